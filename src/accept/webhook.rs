//! Turning a provider's signed request into an event.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use chrono::Utc;
use serde::Deserialize;
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::model::{
    Event, Fault, Invalid, check_name,
    envelope::Envelope,
    json, limits, signature, topic,
    webhook::{Provider, Webhook},
};

/// What Stripe's and Standard Webhooks' own libraries allow. GitHub signs no time.
const TOLERANCE_SECONDS: u64 = 300;
/// Carries the provider's id to consumers.
const ID_HEADER: &str = "webhook-id";

/// Gives a request's header by its name.
type Header<'a> = &'a dyn Fn(&str) -> Option<&'a str>;

/// Raw, because what is a string to one provider may be anything to another.
#[derive(Deserialize, Default)]
struct Fields<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    r#type: Option<&'a RawValue>,
    action: Option<&'a RawValue>,
}

fn required<'a>(header: Header<'a>, name: &str) -> Result<&'a str, Invalid> {
    // Svix, where Standard Webhooks came from, has a prefix of its own.
    (header(name).or_else(|| header(&name.replace("webhook-", "svix-"))))
        .ok_or_else(|| Invalid::new(Fault::BadSignature, "this header is missing").in_field(name))
}

/// Cut to `bytes`, with `_` for each control character.
fn as_name(text: &str, bytes: usize) -> String {
    text[..text.floor_char_boundary(bytes)].replace(char::is_control, "_")
}

/// The text itself or, if that is no valid key, its hash.
fn as_key(text: String) -> String {
    if check_name("", &text).is_ok() { text } else { hex::encode(Sha256::digest(&text)) }
}

/// What a request's headers say of its signature.
struct Signed<'a> {
    /// Signed in front of the body.
    prefix: String,
    timestamp: Option<&'a str>,
    signatures: Vec<Vec<u8>>,
}

impl<'a> Signed<'a> {
    fn read(provider: Provider, header: Header<'a>) -> Result<Self, Invalid> {
        Ok(match provider {
            Provider::Github => {
                let signature = required(header, "x-hub-signature-256")?.strip_prefix("sha256=");
                let signatures = signature.into_iter().flat_map(hex::decode).collect();
                Self { prefix: String::new(), timestamp: None, signatures }
            }
            Provider::Stripe => {
                let items = required(header, "stripe-signature")?.split(',').map(str::trim);
                let time =
                    items.clone().find_map(|item| item.strip_prefix("t=")).unwrap_or_default();
                let signatures =
                    items.filter_map(|item| hex::decode(item.strip_prefix("v1=")?).ok());
                Self {
                    prefix: format!("{time}."),
                    timestamp: Some(time),
                    signatures: signatures.collect(),
                }
            }
            Provider::Standard => {
                let id = required(header, "webhook-id")?;
                let time = required(header, "webhook-timestamp")?;
                let items = required(header, "webhook-signature")?.split(' ');
                let signatures =
                    items.filter_map(|item| BASE64_STANDARD.decode(item.strip_prefix("v1,")?).ok());
                Self {
                    prefix: format!("{id}.{time}."),
                    timestamp: Some(time),
                    signatures: signatures.collect(),
                }
            }
        })
    }
}

impl Webhook {
    /// Form encoding can make a payload three times as long.
    pub fn body_limit(&self) -> usize {
        match self.provider {
            Provider::Github => 3 * self.rules.max_payload + "payload=".len(),
            _ => self.rules.max_payload,
        }
    }

    /// `None` if the request is genuine, but of a type that is not wanted.
    pub fn receive(&self, header: Header, body: &Bytes) -> Result<Option<Event>, Invalid> {
        self.verify(header, body)?;
        let payload = match self.provider {
            Provider::Github if body.starts_with(b"payload=") => {
                let field = url::form_urlencoded::parse(body).next();
                field.map(|(_, value)| value.into_owned()).unwrap_or_default().into()
            }
            _ => body.clone(),
        };
        let json = json::text(&payload)?;
        let fields: Fields = json::object(json).unwrap_or_default();
        let text = |field: Option<&RawValue>| serde_json::from_str::<String>(field?.get()).ok();
        let of_payload = || text(fields.r#type).unwrap_or_else(|| "unknown".to_owned());
        let (id, event_type) = match self.provider {
            Provider::Github => {
                let action =
                    text(fields.action).map(|action| format!(".{action}")).unwrap_or_default();
                (
                    required(header, "x-github-delivery")?.to_owned(),
                    required(header, "x-github-event")?.to_owned() + &action,
                )
            }
            Provider::Stripe => (
                text(fields.id).ok_or_else(|| Invalid::field("id", "a Stripe event has one"))?,
                of_payload(),
            ),
            Provider::Standard => (required(header, "webhook-id")?.to_owned(), of_payload()),
        };
        // A provider gives up after a 4xx, so what it has signed is made to fit.
        let event_type = as_name(&event_type, limits::NAME_BYTES - self.name.len() - 1);
        let id = as_key(id);
        if !self.events.iter().any(|pattern| topic::matches(pattern, &event_type)) {
            return Ok(None);
        }
        let ordering_key = self.ordering_key.as_ref().and_then(|path| json::text_at(json, path));
        let envelope = Envelope {
            headers: Some([(ID_HEADER.to_owned(), id.clone().into())].into_iter().collect()),
            idempotency_key: Some(id),
            ordering_key: ordering_key.filter(|key| !key.is_empty()).map(as_key),
            ..Envelope::bare(format!("{}.{event_type}", self.name))
        };
        envelope.around(&payload, &self.rules).map(Some)
    }

    fn verify(&self, header: Header, body: &[u8]) -> Result<(), Invalid> {
        let refuse = |reason| Err(Invalid::new(Fault::BadSignature, reason));
        let Signed { prefix, timestamp, signatures } = Signed::read(self.provider, header)?;
        if !signature::verify(&self.secrets, &prefix, body, &signatures) {
            return refuse("the signature does not match the body and this webhook's secret");
        }
        let is_recent = |text: &str| {
            text.parse()
                .is_ok_and(|time| Utc::now().timestamp().abs_diff(time) <= TOLERANCE_SECONDS)
        };
        if timestamp.is_none_or(is_recent) {
            Ok(())
        } else {
            refuse("the timestamp is more than 5 minutes from now")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{EventRules, signature::Secret};

    #[test]
    fn fuzz_no_signature_header_passes_without_the_signature_in_it() {
        let secrets = vec![Secret::plain("secret").unwrap()];
        let now = Utc::now().timestamp().to_string();
        let rules =
            EventRules { exchange: "events".into(), other_exchanges: Vec::new(), max_payload: 500 };
        let body = Bytes::from_static(br#"{"id": "1", "type": "a"}"#);
        let mac = |prefix: &str| hmac::Mac::finalize(secrets[0].mac(prefix, &body)).into_bytes();
        let github = hex::encode(mac(""));
        let stripe = hex::encode(mac(&format!("{now}.")));
        let standard = BASE64_STANDARD.encode(mac(&format!("1.{now}.")));
        for (provider, signature, genuine) in [
            (Provider::Github, &github, format!("sha256={github}")),
            (Provider::Stripe, &stripe, format!("t={now},v1=00,v1={stripe}")),
            (Provider::Standard, &standard, format!("v1,AAAA v1,{standard}")),
        ] {
            let webhook = Webhook {
                name: "w".to_owned(),
                provider,
                secrets: secrets.clone(),
                events: vec!["#".to_owned()],
                ordering_key: None,
                rules: rules.clone(),
            };
            crate::model::fuzz::mutations_of(&[genuine.as_bytes()], |input| {
                let given = String::from_utf8_lossy(input);
                let header = |name: &str| {
                    Some(if name.contains("signature") {
                        &*given
                    } else if name.contains("time") {
                        &now
                    } else {
                        "1"
                    })
                };
                match webhook.receive(&header, &body) {
                    Ok(_) => assert!(given.to_lowercase().contains(&signature.to_lowercase())),
                    Err(refusal) => {
                        assert!(refusal.fault == Fault::BadSignature && given != genuine)
                    }
                }
            });
        }
    }
}
