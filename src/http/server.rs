//! Accepting connections. `axum::serve` has no deadline for headers and leaves Nagle on.

use std::{sync::Arc, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, sync::Semaphore};
use tokio_util::sync::CancellationToken;

use crate::{
    config::LiveConfig,
    model::limits::{self, KIB},
};

/// Further clients wait in the kernel's queue until one of these ends.
const MAX_CONNECTIONS: usize = 10_000;
/// Bounds each connection's memory, and with it the size of a request's headers.
const CONNECTION_BUFFER: usize = 32 * KIB;

/// Serves until `stop`, then finishes the requests in progress.
pub async fn serve(
    listener: TcpListener,
    router: Router,
    config: LiveConfig,
    stop: CancellationToken,
) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).max_buf_size(CONNECTION_BUFFER);
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let connections = GracefulShutdown::new();
    let accept = || async { (slots.clone().acquire_owned().await, listener.accept().await) };
    while let Some((slot, accepted)) = stop.run_until_cancelled(accept()).await {
        let stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                // Usually out of file descriptors, which spinning would not cure.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let _ = stream.set_nodelay(true);
        // hyper has no deadline for writing, and an answer that nobody reads holds memory.
        #[cfg(target_os = "linux")]
        let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(limits::BODY_DEADLINE));
        // hyper counts the wait for a request and the reading of its headers as one.
        http.header_read_timeout(config.borrow().idle_timeout);
        let service = TowerToHyperService::new(router.clone());
        let connection = connections.watch(http.serve_connection(TokioIo::new(stream), service));
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(%error, "connection ended");
            }
            drop(slot);
        });
    }
    drop(listener);
    connections.shutdown().await;
}
