//! The AMQP properties that the gateway does not use itself, but hands on.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Invalid, check_name};

/// As they are stored, which the first release fixed.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Properties {
    pub content_type: Option<String>,
    pub content_encoding: Option<String>,
    pub reply_to: Option<String>,
    pub kind: Option<String>,
    pub app_id: Option<String>,
    /// Only an adopted message has its own.
    pub timestamp: Option<u64>,
}

/// AMQP properties, each 1 to 255 bytes. They only describe the payload, which stays as it is.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct AmqpProperties {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub r#type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_to: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub app_id: Option<String>,
    /// `application/json` if a sender gives none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_encoding: Option<String>,
}

impl From<Properties> for AmqpProperties {
    fn from(stored: Properties) -> Self {
        let Properties { content_type, content_encoding, reply_to, kind, app_id, .. } = stored;
        Self { r#type: kind, reply_to, app_id, content_type, content_encoding }
    }
}

impl AmqpProperties {
    pub(super) fn checked(self) -> Result<Box<Properties>, Invalid> {
        let checked = |name: &str, text: Option<String>| match &text {
            Some(given) => check_name(&format!("properties.{name}"), given).map(|()| text),
            None => Ok(None),
        };
        Ok(Box::new(Properties {
            content_type: checked("content_type", self.content_type)?
                .or(Some("application/json".to_owned())),
            content_encoding: checked("content_encoding", self.content_encoding)?,
            reply_to: checked("reply_to", self.reply_to)?,
            kind: checked("type", self.r#type)?,
            app_id: checked("app_id", self.app_id)?,
            timestamp: None,
        }))
    }
}
