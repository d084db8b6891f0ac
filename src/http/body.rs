//! Reading a request's body within the limits on size, time and memory.

use std::{io::Read, time::Duration};

use axum::{
    body::{Body, BodyDataStream},
    http::{HeaderMap, HeaderName, StatusCode, header},
};
use bytes::Bytes;
use flate2::read::MultiGzDecoder;
use futures_util::StreamExt;
use tokio::time::timeout;

use super::Problem;
use crate::{
    model::{
        Fault, Invalid,
        limits::{self, KIB},
    },
    runtime::budget::{Budget, Exhausted, Share},
};

/// What a request costs beside its body, so that tiny ones are bounded in number too.
const REQUEST_OVERHEAD: usize = KIB;
/// Many clients read no answer until they have sent everything, and would see only a reset.
const DRAIN_FOR: Duration = Duration::from_secs(1);

/// What curl, fetch and others put on a body when they are told nothing.
const DEFAULT_TYPES: [&str; 4] =
    ["", "application/x-www-form-urlencoded", "text/plain", "application/octet-stream"];

/// The content types that a route takes.
#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Json,
    AnyType,
}

/// The body, decompressed, and the memory that stands for it.
pub async fn read(
    headers: &HeaderMap,
    body: Body,
    takes: Takes,
    limit: usize,
    budget: &Budget,
) -> Result<(Bytes, Share), Problem> {
    let mut stream = body.into_data_stream();
    let is_gzip = match check_headers(headers, takes, limit) {
        Ok(is_gzip) => is_gzip,
        // This client waits to be asked for the body, and reading would ask.
        Err(problem) if headers.contains_key(header::EXPECT) => return Err(problem),
        Err(problem) => return Err(drain(stream, problem).await),
    };
    let mut memory = budget.share();
    let bytes = match timeout(limits::BODY_DEADLINE, collect(&mut stream, limit, &mut memory)).await
    {
        Ok(Ok(bytes)) => bytes,
        Ok(Err(problem)) => {
            drop(memory);
            return Err(drain(stream, problem).await);
        }
        Err(_) => {
            let detail = format!("the body did not arrive within {:?}", limits::BODY_DEADLINE);
            return Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", detail));
        }
    };
    let bytes = if is_gzip { gunzip(&bytes, limit, &mut memory)? } else { bytes };
    Ok((bytes.into(), memory))
}

fn lowercase(headers: &HeaderMap, name: HeaderName) -> String {
    let value = headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()));
    value.unwrap_or_default().to_ascii_lowercase()
}

/// The content type without its parameters.
pub fn media_type(headers: &HeaderMap) -> String {
    lowercase(headers, header::CONTENT_TYPE).split(';').next().unwrap_or_default().trim().to_owned()
}

/// The whole content type, if it says that the body is something other than JSON.
pub fn binary_type(headers: &HeaderMap) -> Option<String> {
    let media_type = media_type(headers);
    let may_be_json = media_type.contains("json") || DEFAULT_TYPES.contains(&media_type.as_str());
    let given = headers.get(header::CONTENT_TYPE).filter(|_| !may_be_json)?;
    Some(String::from_utf8_lossy(given.as_bytes()).into_owned())
}

fn unsupported(detail: String) -> Problem {
    Invalid::new(Fault::UnsupportedType, detail).into()
}

/// Whether the body is compressed, if it is one that we would read.
fn check_headers(headers: &HeaderMap, takes: Takes, limit: usize) -> Result<bool, Problem> {
    if let (Takes::Json, Some(given)) = (takes, binary_type(headers)) {
        return Err(unsupported(format!("the body must be JSON, not {given}")));
    }
    if lowercase(headers, header::CONTENT_LENGTH).parse().is_ok_and(|length: usize| length > limit)
    {
        return Err(too_large(limit));
    }
    match lowercase(headers, header::CONTENT_ENCODING).as_str() {
        "" | "identity" => Ok(false),
        "gzip" | "x-gzip" => Ok(true),
        other => Err(unsupported(format!("the only content encoding is gzip, not {other}"))),
    }
}

async fn collect(
    stream: &mut BodyDataStream,
    limit: usize,
    memory: &mut Share,
) -> Result<Vec<u8>, Problem> {
    memory.grow(REQUEST_OVERHEAD)?;
    let mut bytes = Vec::new();
    while let Some(chunk) = stream.next().await {
        let chunk = chunk.map_err(|error| malformed(format!("the body broke off: {error}")))?;
        append(&mut bytes, &chunk, limit, memory)?;
    }
    Ok(bytes)
}

fn gunzip(compressed: &[u8], limit: usize, memory: &mut Share) -> Result<Vec<u8>, Problem> {
    let mut decoder = MultiGzDecoder::new(compressed);
    let mut bytes = Vec::new();
    let mut chunk = [0; 16 * KIB];
    loop {
        match decoder
            .read(&mut chunk)
            .map_err(|error| malformed(format!("not valid gzip: {error}")))?
        {
            0 => return Ok(bytes),
            length => append(&mut bytes, &chunk[..length], limit, memory)?,
        }
    }
}

fn append(
    bytes: &mut Vec<u8>,
    chunk: &[u8],
    limit: usize,
    memory: &mut Share,
) -> Result<(), Problem> {
    if bytes.len() + chunk.len() > limit {
        return Err(too_large(limit));
    }
    memory.grow(chunk.len())?;
    bytes.extend_from_slice(chunk);
    Ok(())
}

async fn drain(mut stream: BodyDataStream, problem: Problem) -> Problem {
    let _ = timeout(DRAIN_FOR, async { while let Some(Ok(_)) = stream.next().await {} }).await;
    problem
}

fn too_large(limit: usize) -> Problem {
    Invalid::new(Fault::TooLarge, format!("the body is larger than the limit of {limit} bytes"))
        .into()
}

fn malformed(detail: String) -> Problem {
    Problem::new(StatusCode::BAD_REQUEST, "malformed", detail)
}

impl From<Exhausted> for Problem {
    fn from(_: Exhausted) -> Self {
        Self::unavailable("overloaded", "too many requests are in progress; try again shortly")
    }
}
