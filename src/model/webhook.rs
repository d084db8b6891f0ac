//! A webhook's settings, and what each provider's requests look like. `accept::webhook` checks the
//! requests against these descriptions.

use serde::Deserialize;

use super::{
    EventRules,
    signature::{Algorithm, Secret},
};

pub struct Webhook {
    pub name: String,
    pub description: Description,
    pub secrets: Vec<Secret>,
    /// Patterns for the event types that are stored.
    pub events: Vec<String>,
    /// The dotted path to the ordering key in a payload.
    pub ordering_key: Option<String>,
    pub rules: EventRules,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Provider {
    Github,
    Stripe,
    Standard,
    Shopify,
    Slack,
    Gitlab,
    Paddle,
    /// The settings describe it.
    Hmac,
}

#[derive(Default)]
pub struct Description {
    pub signing: Signing,
    /// A header that may hold the secret itself, in place of a signature.
    pub token_header: Option<&'static str>,
    /// The first of these that a request has is its id. Without one, it is not deduplicated.
    pub id: Vec<Place>,
    /// Distinct events of one type may share an id, so only the same body makes a repeat. Other
    /// providers may change the body between tries.
    pub shares_ids: bool,
    /// Headers that begin with the first of these may come with the second in its place.
    pub other_prefix: Option<(&'static str, &'static str)>,
    /// The first of these that a request has is its type.
    pub kind: Vec<Place>,
    /// A second word for the type.
    pub action: Option<Place>,
    /// The request's headers that consumers need too.
    pub kept_headers: &'static [&'static str],
    /// The body may be a form, with the JSON in `payload`.
    pub may_be_a_form: bool,
    /// A payload of the type `url_verification` wants its `challenge` back.
    pub has_challenge: bool,
    /// The answer is 202. The others get 200, which is all that some take for success.
    pub takes_202: bool,
}

#[derive(Default)]
pub struct Signing {
    pub header: String,
    /// Between the items of that header.
    pub separator: Option<char>,
    /// In front of each item that is a signature.
    pub prefix: String,
    pub encoding: Encoding,
    pub algorithm: Algorithm,
    /// What is signed in front of the body, with `{id}` and `{time}` filled in.
    pub preamble: &'static str,
    /// In seconds since 1970.
    pub time: Option<Place>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
    #[default]
    Hex,
    Base64,
}

/// Where in a request a value is.
pub enum Place {
    Header(String),
    /// A dotted path into the payload.
    Path(String),
    /// After this prefix, among the items of the signature's header.
    Item(&'static str),
}

fn header(name: &str) -> Place {
    Place::Header(name.to_owned())
}

fn path(path: &str) -> Place {
    Place::Path(path.to_owned())
}

fn signing(header: &str, prefix: &str) -> Signing {
    Signing { header: header.to_owned(), prefix: prefix.to_owned(), ..Signing::default() }
}

impl Provider {
    pub fn description(self) -> Description {
        let plain = Description::default();
        match self {
            Self::Github => Description {
                signing: signing("x-hub-signature-256", "sha256="),
                id: vec![header("x-github-delivery")],
                // Each GitHub App that is told of an event gets its own body under the one id.
                shares_ids: true,
                kind: vec![header("x-github-event")],
                action: Some(path("action")),
                may_be_a_form: true,
                takes_202: true,
                ..plain
            },
            Self::Stripe => Description {
                signing: Signing {
                    separator: Some(','),
                    preamble: "{time}.",
                    time: Some(Place::Item("t=")),
                    ..signing("stripe-signature", "v1=")
                },
                id: vec![path("id")],
                kind: vec![path("type")],
                takes_202: true,
                ..plain
            },
            Self::Standard => Description {
                signing: Signing {
                    separator: Some(' '),
                    encoding: Encoding::Base64,
                    preamble: "{id}.{time}.",
                    time: Some(header("webhook-timestamp")),
                    ..signing("webhook-signature", "v1,")
                },
                id: vec![header("webhook-id")],
                // Standard Webhooks came from Svix.
                other_prefix: Some(("webhook-", "svix-")),
                kind: vec![path("type")],
                takes_202: true,
                ..plain
            },
            Self::Shopify => Description {
                signing: Signing {
                    encoding: Encoding::Base64,
                    ..signing("x-shopify-hmac-sha256", "")
                },
                id: vec![header("x-shopify-event-id"), header("x-shopify-webhook-id")],
                shares_ids: true,
                other_prefix: Some(("x-shopify-", "shopify-")),
                kind: vec![header("x-shopify-topic")],
                action: Some(header("x-shopify-action")),
                kept_headers: &[
                    "x-shopify-shop-domain",
                    "x-shopify-api-version",
                    "x-shopify-triggered-at",
                    "x-shopify-handle",
                    "x-shopify-resource-id",
                ],
                ..plain
            },
            Self::Slack => Description {
                signing: Signing {
                    preamble: "v0:{time}:",
                    time: Some(header("x-slack-request-timestamp")),
                    ..signing("x-slack-signature", "v0=")
                },
                id: vec![path("event_id")],
                kind: vec![path("event.type"), path("type")],
                has_challenge: true,
                ..plain
            },
            Self::Gitlab => Description {
                signing: Self::Standard.description().signing,
                token_header: Some("x-gitlab-token"),
                id: vec![
                    header("webhook-id"),
                    header("idempotency-key"),
                    header("x-gitlab-event-uuid"),
                ],
                shares_ids: true,
                kind: vec![path("object_kind"), path("event_name")],
                action: Some(path("object_attributes.action")),
                ..plain
            },
            Self::Paddle => Description {
                signing: Signing {
                    separator: Some(';'),
                    preamble: "{time}:",
                    time: Some(Place::Item("ts=")),
                    ..signing("paddle-signature", "h1=")
                },
                id: vec![path("event_id")],
                kind: vec![path("event_type")],
                ..plain
            },
            Self::Hmac => plain,
        }
    }

    pub fn secret_reader(self) -> fn(&str) -> Result<Secret, &'static str> {
        match self {
            Self::Standard => Secret::standard,
            // A signing token has that prefix, and a secret token is any text.
            Self::Gitlab => |text| {
                if text.starts_with("whsec_") {
                    Secret::standard(text)
                } else {
                    Secret::plain(text)
                }
            },
            _ => Secret::plain,
        }
    }
}
