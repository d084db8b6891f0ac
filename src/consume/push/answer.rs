//! What an endpoint's answer means.

use std::time::{Duration, SystemTime};

use reqwest::{
    Response,
    header::{self, HeaderMap},
};

use crate::model::limits;

const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Success,
    Failure,
    /// The endpoint says that this message can never succeed.
    FinalFailure,
    TooManyRequests,
    /// The endpoint is not there, or only a proxy in front of it is.
    Down,
}

pub struct Answer {
    pub kind: Kind,
    /// Empty for a success.
    pub error: String,
    /// Zero if the answer names no time.
    pub retry_after: Duration,
}

impl Answer {
    pub async fn of(sent: reqwest::Result<Response>, timeout: Duration) -> Self {
        let (kind, error) = match sent {
            Ok(response) => return Self::read(response).await,
            Err(error) if error.is_timeout() && !error.is_connect() => {
                (Kind::Failure, format!("no answer within {timeout:?}"))
            }
            // With its causes, but not the URL, which may hold a token.
            Err(error) => (Kind::Down, format!("{:#}", anyhow::Error::new(error.without_url()))),
        };
        Self { kind, error, retry_after: Duration::ZERO }
    }

    async fn read(mut response: Response) -> Self {
        let status = response.status().as_u16();
        let retry_after = retry_after(response.headers(), SystemTime::now()).unwrap_or_default();
        // Read after a success too, or the connection could not be used again.
        let mut body = Vec::new();
        while body.len() <= limits::ERROR_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend_from_slice(&chunk);
        }
        let kind = match status {
            200..=299 => return Self { kind: Kind::Success, error: String::new(), retry_after },
            422 => Kind::FinalFailure,
            429 => Kind::TooManyRequests,
            // 520 to 530 are how Cloudflare says that it cannot reach the origin.
            502..=504 | 520..=530 => Kind::Down,
            _ => Kind::Failure,
        };
        let error = format!("HTTP {status} {}", String::from_utf8_lossy(&body));
        Self { kind, error: limits::shortened(error.trim_end(), limits::ERROR_BYTES), retry_after }
    }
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
