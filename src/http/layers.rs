//! All of the API's middleware, as tower layers.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use axum::{
    Router,
    extract::{MatchedPath, Request},
    response::{IntoResponse, Response},
};
use tower::{Service, ServiceBuilder};
use tower_http::validate_request::ValidateRequestHeaderLayer;

use super::{Api, auth};
use crate::{model::access::Access, telemetry::metrics::METRICS};

/// Wraps the routes, outermost layer first. Each stack is added in one go, because axum boxes
/// every request's future once for each call of `layer`.
pub fn apply(public: Router<Api>, keyed: Router<Api>, access: Arc<Access>) -> Router<Api> {
    let require_key = ValidateRequestHeaderLayer::custom(move |request: &mut Request| {
        auth::authenticate(&access, request).map_err(IntoResponse::into_response)
    });
    let for_public = ServiceBuilder::new().layer_fn(CountRequests);
    let for_keyed = ServiceBuilder::new().layer_fn(CountRequests).layer(require_key);
    public.layer(for_public).merge(keyed.route_layer(for_keyed))
}

/// Counts and times each request by its route.
#[derive(Clone)]
struct CountRequests<S>(S);

pin_project_lite::pin_project! {
    struct Counted<F> {
        #[pin]
        answer: F,
        route: Option<MatchedPath>,
        started: Instant,
    }
}

impl<S: Service<Request, Response = Response>> Service<Request> for CountRequests<S> {
    type Response = Response;
    type Error = S::Error;
    type Future = Counted<S::Future>;

    fn poll_ready(&mut self, context: &mut Context) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> Self::Future {
        let (route, started) = (request.extensions().get().cloned(), Instant::now());
        Counted { answer: self.0.call(request), route, started }
    }
}

impl<F: Future<Output = Result<Response, E>>, E> Future for Counted<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context) -> Poll<F::Output> {
        let this = self.project();
        let response = ready!(this.answer.poll(context))?;
        let route = this.route.as_ref().map_or("none", MatchedPath::as_str);
        let seconds = this.started.elapsed().as_secs_f64();
        METRICS.requests.with_label_values(&[route, response.status().as_str()]).inc();
        METRICS.request_seconds.with_label_values(&[route]).observe(seconds);
        Poll::Ready(Ok(response))
    }
}
