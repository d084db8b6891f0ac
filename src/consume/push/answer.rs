//! What an endpoint's answer means.

use std::time::{Duration, SystemTime};

use reqwest::{
    Response,
    header::{self, HeaderMap},
};
use serde_json::value::RawValue;

use crate::{
    config::Endpoint,
    model::{json, limits},
};

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Success,
    Failure,
    /// The endpoint says that this message can never succeed.
    FinalFailure,
    TooManyRequests,
    /// The endpoint wants no more pushes.
    Gone,
    /// The request may have reached the endpoint, but no answer came, or only that of a proxy in front of it.
    Unanswered,
    /// The request was never sent.
    Unreachable,
}

pub struct Answer {
    pub kind: Kind,
    /// Empty for a success.
    pub error: String,
    /// Zero if the answer names no time.
    pub retry_after: Duration,
    /// With `keep_result`, the body of a success, if that is JSON within the limits.
    pub result: Option<String>,
}

impl Answer {
    pub async fn of(sent: reqwest::Result<Response>, endpoint: &Endpoint) -> Self {
        let (kind, error) = match sent {
            Ok(response) => return Self::read(response, endpoint.keep_result).await,
            Err(error) if error.is_timeout() && !error.is_connect() => {
                (Kind::Unanswered, format!("no answer within {:?}", endpoint.timeout))
            }
            Err(error) => {
                let kind = if error.is_connect() { Kind::Unreachable } else { Kind::Unanswered };
                // With its causes, but not the URL, which may hold a token.
                (kind, format!("{:#}", anyhow::Error::new(error.without_url())))
            }
        };
        Self { kind, error, retry_after: Duration::ZERO, result: None }
    }

    async fn read(mut response: Response, keeps_result: bool) -> Self {
        let status = response.status().as_u16();
        let retry_after = retry_after(response.headers(), SystemTime::now()).unwrap_or_default();
        let kind = match status {
            200..=299 => Kind::Success,
            410 => Kind::Gone,
            422 => Kind::FinalFailure,
            429 => Kind::TooManyRequests,
            // 520 to 530 are how Cloudflare says that the origin has failed it.
            502..=504 | 520..=530 => Kind::Unanswered,
            _ => Kind::Failure,
        };
        let is_result = keeps_result && kind == Kind::Success;
        let limit = if is_result { limits::RESULT_BYTES } else { limits::ERROR_BYTES };
        // Read after a success too, or the connection could not be used again.
        let mut body = Vec::new();
        let is_whole = loop {
            match response.chunk().await {
                Ok(Some(chunk)) if body.len() <= limit => body.extend_from_slice(&chunk),
                last => break matches!(last, Ok(None)),
            }
        };
        if kind == Kind::Success {
            let result = (is_result && is_whole).then(|| result(&body)).flatten();
            return Self { kind, error: String::new(), retry_after, result };
        }
        let error = format!("HTTP {status} {}", String::from_utf8_lossy(&body));
        let error = limits::shortened(error.trim_end(), limits::ERROR_BYTES);
        Self { kind, error, retry_after, result: None }
    }
}

fn result(body: &[u8]) -> Option<String> {
    let value: Option<&RawValue> = serde_json::from_str(json::text(body).ok()?).ok()?;
    json::result(value?).ok()
}

fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    let seconds = match date(header::RETRY_AFTER) {
        // The endpoint's clock may be behind ours or ahead, so the longer wait counts.
        Some(until) => until
            .duration_since(date(header::DATE).map_or(now, |theirs| theirs.min(now)))
            .ok()?
            .as_secs_f64(),
        None => text(header::RETRY_AFTER)?.parse().ok().filter(|seconds| *seconds >= 0.0)?,
    };
    Some(Duration::from_secs_f64(seconds.min(LONGEST_RETRY_AFTER.as_secs_f64())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_read_in_each_form_by_the_slower_clock_and_up_to_an_hour() {
        let now = httpdate::parse_http_date("Tue, 01 Jan 2030 00:00:10 GMT").unwrap();
        for (given, their_time, seconds) in [
            ("1.5", "", Some(1.5)),
            ("99999999999999999999999", "", Some(3600.0)),
            ("Tue, 01 Jan 2030 00:00:15 GMT", "", Some(5.0)),
            ("Tue, 01 Jan 2030 00:00:08 GMT", "Tue, 01 Jan 2030 00:00:01 GMT", Some(7.0)),
            ("Tue, 01 Jan 2030 00:00:30 GMT", "Tue, 01 Jan 2030 00:00:29 GMT", Some(20.0)),
            ("Tue, 01 Jan 2030 00:00:08 GMT", "", None),
            ("-1", "", None),
            ("NaN", "", None),
        ] {
            let headers = [(header::RETRY_AFTER, given), (header::DATE, their_time)];
            let headers =
                headers.into_iter().map(|(name, text)| (name, text.parse().unwrap())).collect();
            assert_eq!(
                retry_after(&headers, now).map(|time| time.as_secs_f64()),
                seconds,
                "{given}"
            );
        }
    }
}
