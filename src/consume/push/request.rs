//! One signed POST, and what its answer means.

use std::time::Duration;

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use reqwest::{Client, Response, header, redirect};

use crate::{
    config::Endpoint,
    consume::pull::Leased,
    model::{headers, limits, signature, traceparent},
};

const CONNECT_DEADLINE: Duration = Duration::from_secs(5);

pub enum Answer {
    Success,
    Failure { error: String, retry: bool },
    Down { error: String, retry_after: Option<Duration> },
}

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

pub async fn send(
    client: &Client,
    endpoint: &Endpoint,
    Leased { message_id, event, attempt, .. }: Leased,
) -> Answer {
    let id = message_id.to_string();
    let timestamp = chrono::Utc::now().timestamp().to_string();
    // Header values are ASCII to most servers.
    const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
    let ascii = |text: &str| utf8_percent_encode(text, ESCAPED).to_string();
    let content_type =
        event.properties.as_ref().and_then(|properties| properties.content_type.as_deref());
    let mut request = client
        .post(endpoint.url.clone())
        .header(header::CONTENT_TYPE, ascii(content_type.unwrap_or("application/json")))
        .header(
            "webhook-signature",
            signature::sign_standard(&endpoint.secrets, &id, &timestamp, &event.payload),
        )
        .header("webhook-id", id)
        .header("webhook-timestamp", timestamp)
        .header("ackgate-routing-key", ascii(&event.routing_key))
        .header(headers::ATTEMPT, attempt);
    let text = |name| event.headers.get(name).and_then(|value| value.as_str());
    let optional = [
        ("ackgate-correlation-id", event.correlation_id.as_deref()),
        (traceparent::HEADER, text(traceparent::HEADER)),
    ];
    for (name, value) in optional {
        if let Some(value) = value {
            request = request.header(name, ascii(value));
        }
    }
    match request.body(event.payload).send().await {
        Ok(response) => judge(response).await,
        Err(error) if error.is_connect() => {
            Answer::Down { error: describe(error), retry_after: None }
        }
        Err(error) if error.is_timeout() => Answer::Failure {
            error: format!("no answer within {:?}", endpoint.timeout),
            retry: true,
        },
        Err(error) => Answer::Failure { error: describe(error), retry: true },
    }
}

async fn judge(mut response: Response) -> Answer {
    let status = response.status();
    let retry_after = response
        .headers()
        .get(header::RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    // Read after a success too, or the connection could not be used again.
    let mut body = Vec::new();
    while body.len() <= limits::ERROR_BYTES
        && let Ok(Some(chunk)) = response.chunk().await
    {
        body.extend_from_slice(&chunk);
    }
    let error = || {
        format!("HTTP {} {}", status.as_u16(), String::from_utf8_lossy(&body)).trim_end().to_owned()
    };
    match status.as_u16() {
        200..=299 => Answer::Success,
        429 | 502 | 503 => {
            Answer::Down { error: error(), retry_after: retry_after.map(Duration::from_secs) }
        }
        code => Answer::Failure { error: error(), retry: code != 422 },
    }
}

/// With its causes, but not the URL, which may hold a token.
fn describe(error: reqwest::Error) -> String {
    format!("{:#}", anyhow::Error::new(error.without_url()))
}
