//! One signed POST.

use std::time::Duration;

use chrono::SecondsFormat;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::{
    Client,
    header::{HeaderMap, HeaderName, HeaderValue},
    redirect,
};
use serde_json::Value;

use super::answer::Answer;
use crate::{
    config::Endpoint,
    consume::leased::Leased,
    model::{Event, cloud_event, headers, limits::KIB, signature, traceparent},
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// The buffers of the connection that a request has to itself.
const CONNECTION_BYTES: usize = 16 * KIB;
/// For the gateway's own headers, which a consumer decodes. Forwarded ones keep their `%`.
const REVERSIBLE: &AsciiSet = &CONTROLS.add(b'%');
/// AMQP publishers also put a character set in `content_encoding`, which HTTP servers would refuse.
const HTTP_ENCODINGS: [&str; 4] = ["gzip", "deflate", "br", "zstd"];

pub fn client(endpoint: &Endpoint) -> reqwest::Result<Client> {
    Client::builder()
        .user_agent(concat!("ackgate/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        // Less than the whole, so that an unreachable host counts as down and not as slow.
        .connect_timeout(CONNECT_DEADLINE.min(endpoint.timeout / 2))
        .timeout(endpoint.timeout)
        // Below the five seconds after which Node and others close an idle connection.
        .pool_idle_timeout(Duration::from_secs(2))
        .build()
}

pub async fn send(client: &Client, endpoint: &Endpoint, mut message: Leased) -> Answer {
    message.memory.resize(message.memory.bytes() + CONNECTION_BYTES);
    let mut headers = forwarded(endpoint, &message.event);
    headers.extend(own_headers(endpoint, &message));
    headers.extend(endpoint.headers.clone());
    let request = client.post(endpoint.url.clone()).headers(headers).body(message.event.payload);
    Answer::of(request.send().await, endpoint).await
}

/// Header values are ASCII to most servers.
fn ascii(text: &str, escaped: &'static AsciiSet) -> HeaderValue {
    HeaderValue::try_from(utf8_percent_encode(text, escaped).to_string())
        .expect("only visible ASCII is left")
}

fn forwarded(endpoint: &Endpoint, event: &Event) -> HeaderMap {
    let is_cloud_event = event.is_cloud_event();
    let raw = |name: &str| event.properties.as_ref()?.raw_attributes.get(name).cloned();
    let header = |(name, value): (&String, &Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let name = HeaderName::try_from(name).ok()?;
        match is_cloud_event && name.as_str().starts_with(cloud_event::PREFIX) {
            true if name == cloud_event::CONTENT_TYPE_HEADER => None,
            true => {
                let value = raw(name.as_str()).unwrap_or_else(|| cloud_event::header_value(&text));
                Some((name, ascii(&value, CONTROLS)))
            }
            false => endpoint.forwards(&name).then(|| (name, ascii(&text, CONTROLS))),
        }
    };
    event.headers.parse().unwrap_or_default().iter().filter_map(header).collect()
}

fn own_headers(
    endpoint: &Endpoint,
    Leased { message_id, event, attempt, sequence, accepted_at, .. }: &Leased,
) -> HeaderMap {
    let (id, attempt) = (message_id.to_string(), attempt.to_string());
    let timestamp = chrono::Utc::now().timestamp().to_string();
    let signature = signature::sign_standard(&endpoint.secrets, &id, &timestamp, &event.payload);
    let accepted_at = accepted_at.to_rfc3339_opts(SecondsFormat::Micros, true);
    let sequence = sequence.map(|number| number.to_string());
    let properties = event.properties.as_deref();
    let encoding = properties.and_then(|properties| properties.content_encoding.as_deref());
    let [parent, trace_state, original_id] =
        [traceparent::HEADER, traceparent::STATE_HEADER, headers::ORIGINAL_ID]
            .map(|name| event.headers.get::<String>(name));
    let as_they_are = [
        ("webhook-id", Some(&*id)),
        ("webhook-timestamp", Some(&timestamp)),
        ("webhook-signature", Some(&signature)),
        (headers::ATTEMPT, Some(&attempt)),
        (headers::SEQUENCE, sequence.as_deref()),
        ("ackgate-accepted-at", Some(&accepted_at)),
        ("content-type", event.content_type()),
        // Neither the type nor the bytes can say this, since a JSON payload may have any type.
        ("ackgate-binary", event.is_binary().then_some("true")),
        // The HTTP client leaves this out for an empty body, which some servers answer with 411.
        ("content-length", event.payload.is_empty().then_some("0")),
        (
            "content-encoding",
            encoding.filter(|name| {
                HTTP_ENCODINGS.iter().any(|known| name.eq_ignore_ascii_case(known))
                    && !event.is_json()
            }),
        ),
        (traceparent::HEADER, parent.as_deref()),
        (traceparent::STATE_HEADER, trace_state.as_deref()),
    ];
    let encoded = [
        ("ackgate-routing-key", Some(&*event.routing_key)),
        ("ackgate-correlation-id", event.correlation_id.as_deref()),
        (headers::ORDERING_KEY, event.ordering_key.as_deref()),
        (headers::ORIGINAL_ID, original_id.as_deref()),
        ("ackgate-content-encoding", encoding),
        ("ackgate-type", properties.and_then(|properties| properties.kind.as_deref())),
    ];
    let all = (as_they_are.map(|(name, text)| (name, text, CONTROLS)).into_iter())
        .chain(encoded.map(|(name, text)| (name, text, REVERSIBLE)));
    all.filter_map(|(name, text, escaped)| {
        Some((HeaderName::from_static(name), ascii(text?, escaped)))
    })
    .collect()
}
