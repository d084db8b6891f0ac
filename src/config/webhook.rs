//! `[webhooks.NAME]`

use bytesize::ByteSize;
use serde::Deserialize;

use super::{
    Inputs, Mistake, OneOrMore, check_patterns, check_section_name, payload_limit, require,
};
use crate::model::{
    EventRules, lenient,
    signature::Secret,
    webhook::{Provider, Webhook},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    #[serde(deserialize_with = "lenient::word")]
    provider: Provider,
    secret_env: Option<OneOrMore>,
    secret_file: Option<OneOrMore>,
    events: Option<Vec<String>>,
    max_payload: Option<ByteSize>,
    ordering_key: Option<String>,
}

impl Section {
    pub(super) fn resolve(
        &self,
        name: &str,
        rules: &EventRules,
        inputs: &Inputs,
    ) -> Result<Webhook, Mistake> {
        check_section_name(name)?;
        let events = self.events.clone().unwrap_or_else(|| vec!["#".to_owned()]);
        require(!events.is_empty(), "events", "would let nothing in; leave it out to take all")?;
        check_patterns("events", &events)?;
        let parse =
            if self.provider == Provider::Standard { Secret::standard } else { Secret::plain };
        let max_payload = self.max_payload.map_or(Ok(rules.max_payload), payload_limit)?;
        Ok(Webhook {
            name: name.to_owned(),
            provider: self.provider,
            secrets: inputs.secrets(self.secret_env.as_ref(), self.secret_file.as_ref(), parse)?,
            events,
            ordering_key: path("ordering_key", self.ordering_key.as_deref())?,
            rules: EventRules { max_payload, ..rules.clone() },
        })
    }
}

/// A dotted path into a payload. It may begin with JSONPath's `$.` or with jq's `.`.
fn path(setting: &str, given: Option<&str>) -> Result<Option<String>, Mistake> {
    let path = given.map(|path| path.trim().trim_start_matches("$.").trim_start_matches('.'));
    let is_step = |step: &str| !step.is_empty() && !step.contains(['[', ']']);
    let is_usable = path.is_none_or(|path| path.split('.').all(is_step));
    require(is_usable, setting, "must be a dotted path, such as \"data.items.0.id\"")?;
    Ok(path.map(str::to_owned))
}
