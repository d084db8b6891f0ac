//! HTTP by hand, for clients that misbehave.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{Gateway, PATIENCE};

pub async fn connect(gateway: &Gateway, first_bytes: &str) -> TcpStream {
    let mut client = TcpStream::connect(gateway.url.trim_start_matches("http://")).await.unwrap();
    // The gateway may hang up on what it refuses.
    let _ = client.write_all(first_bytes.as_bytes()).await;
    client
}

/// All that the gateway says until it closes the connection.
pub async fn answer(mut client: impl AsyncReadExt + Unpin) -> String {
    let mut bytes = Vec::new();
    let _ = timeout(PATIENCE, client.read_to_end(&mut bytes)).await.unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Clients that send all but the last byte of a body.
pub async fn stalled_uploads(gateway: &Gateway, count: usize, bytes: usize) -> Vec<TcpStream> {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let head = format!(
        "POST /events HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n",
        bytes + 1
    );
    let (request, mut clients) = (head + &" ".repeat(bytes), Vec::new());
    for _ in 0..count {
        clients.push(connect(gateway, &request).await);
    }
    clients
}
