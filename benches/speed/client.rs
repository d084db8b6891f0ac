//! HTTP written by hand, because the load generator shares its cores with what it measures.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub const KEY: &str = "only-for-the-benchmark";

pub struct Client {
    pub authorization: String,
    stream: TcpStream,
    buffer: Vec<u8>,
}

impl Client {
    pub async fn connect(url: &str) -> Self {
        let stream = TcpStream::connect(url.trim_start_matches("http://")).await.unwrap();
        stream.set_nodelay(true).unwrap();
        Self { authorization: format!("Bearer {KEY}"), stream, buffer: Vec::with_capacity(4096) }
    }

    /// The body of the answer, which must be a success.
    pub async fn post(&mut self, path: &str, extra_headers: &str, body: &str) -> &[u8] {
        let authorization = &self.authorization;
        let length = body.len();
        let request = format!(
            "POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n\
             authorization: {authorization}\r\n{extra_headers}content-length: {length}\r\n\r\n{body}"
        );
        self.exchange(&request).await
    }

    /// The same for a GET.
    pub async fn get(&mut self, path: &str) -> &[u8] {
        let authorization = &self.authorization;
        let request = format!(
            "GET {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: {authorization}\r\n\r\n"
        );
        self.exchange(&request).await
    }

    async fn exchange(&mut self, request: &str) -> &[u8] {
        self.stream.write_all(request.as_bytes()).await.unwrap();
        self.buffer.clear();
        loop {
            assert!(
                self.stream.read_buf(&mut self.buffer).await.unwrap() > 0,
                "the connection closed"
            );
            let Some(end) = self.buffer.windows(4).position(|bytes| bytes == b"\r\n\r\n") else {
                continue;
            };
            let head = str::from_utf8(&self.buffer[..end]).unwrap();
            let length: usize = head
                .lines()
                .find_map(|line| line.strip_prefix("content-length: "))
                .unwrap()
                .parse()
                .unwrap();
            if self.buffer.len() == end + 4 + length {
                assert!(
                    head.starts_with("HTTP/1.1 20"),
                    "{}",
                    String::from_utf8_lossy(&self.buffer)
                );
                return &self.buffer[end + 4..];
            }
        }
    }
}
