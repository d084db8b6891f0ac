//! A web service for push subscriptions to call.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use axum::http::{HeaderMap, StatusCode};
use futures_util::FutureExt;
use tokio::{net::TcpListener, task::JoinSet};

use super::Attempt;

pub struct Endpoint {
    pub url: url::Url,
    pub(super) server: JoinSet<()>,
}

impl Endpoint {
    /// `answer` gives the status code.
    pub async fn new<Answering: Future<Output = u16> + Send + 'static>(
        answer: impl Fn(Attempt, HeaderMap) -> Answering + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::with_retry_after(move |attempt, headers| {
            answer(attempt, headers).map(|status| (status, None))
        })
        .await
    }

    pub async fn with_retry_after<
        Answering: Future<Output = (u16, Option<String>)> + Send + 'static,
    >(
        answer: impl Fn(Attempt, HeaderMap) -> Answering + Clone + Send + Sync + 'static,
    ) -> Self {
        let receive = move |headers: HeaderMap, body: bytes::Bytes| async move {
            let optional = |name: &str| Some(headers.get(name)?.to_str().unwrap().to_owned());
            let header = |name: &str| optional(name).unwrap();
            let attempt = Attempt {
                id: header("webhook-id"),
                number: header("ackgate-attempt").parse().unwrap(),
                routing_key: header("ackgate-routing-key"),
                payload: body.into(),
                content_type: optional("content-type"),
                ordering_key: optional("ackgate-ordering-key"),
                sequence: optional("ackgate-sequence").map(|number| number.parse().unwrap()),
                at: Instant::now(),
            };
            let (status, retry_after) = answer(attempt, headers).await;
            let retry_after = retry_after.map(|value| [("retry-after", value)]);
            (StatusCode::from_u16(status).unwrap(), retry_after, [("location", "/")], ())
        };
        Self::serving(axum::Router::new().fallback(receive)).await
    }

    /// Gives every request the same answer.
    pub async fn with_body(status: u16, body: &'static str) -> Self {
        // hyper closes a connection whose request is left unread.
        let answer = async move |_: bytes::Bytes| (StatusCode::from_u16(status).unwrap(), body);
        Self::serving(axum::Router::new().fallback(answer)).await
    }

    pub async fn serving(router: axum::Router) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap()).parse().unwrap();
        let mut server = JoinSet::new();
        server.spawn(async { axum::serve(listener, router).await.unwrap() });
        Self { url, server }
    }
}

/// What an endpoint with a limit has seen.
#[derive(Default)]
pub struct LimitedCounts {
    pub taken: Vec<Instant>,
    pub refused: usize,
}

impl Endpoint {
    /// Takes this many requests in any one second, and answers 429 to the rest.
    pub async fn limited_to(limit: usize) -> (Self, Arc<Mutex<LimitedCounts>>) {
        let counts = Arc::<Mutex<LimitedCounts>>::default();
        let counted = counts.clone();
        let answer = move |_, _| {
            let LimitedCounts { taken, refused } = &mut *counted.lock().unwrap();
            let is_full =
                taken.iter().nth_back(limit - 1).is_some_and(|at| at.elapsed().as_secs() < 1);
            *refused += usize::from(is_full);
            taken.extend((!is_full).then(Instant::now));
            std::future::ready(if is_full { 429 } else { 200 })
        };
        (Self::new(answer).await, counts)
    }
}
