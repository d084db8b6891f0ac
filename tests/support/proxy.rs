//! A TCP proxy that misbehaves on request.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;
use url::Url;

#[derive(Clone, Copy, Default)]
struct Faults {
    port: u16,
    /// Connections numbered below each of these are affected.
    cut_below: usize,
    requests_held_below: usize,
    answers_held_below: usize,
    /// The requests of this one connection are held too.
    held_connection: Option<usize>,
    replacement: Option<(&'static [u8], &'static [u8])>,
}

pub struct Proxy {
    /// The server's URL, with the proxy's port.
    pub url: Url,
    faults: watch::Sender<Faults>,
    accepted: Arc<AtomicUsize>,
    _listener: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server: &Url) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut url = server.clone();
        let port = server.port().unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let (faults, watched) = watch::channel(Faults { port, ..Faults::default() });
        let accepted = Arc::new(AtomicUsize::new(0));
        let numbers = accepted.clone();
        let listener = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(connect(client, numbers.fetch_add(1, SeqCst), watched.clone()));
            }
        });
        Self { url, faults, accepted, _listener: AbortOnDropHandle::new(listener) }
    }

    pub fn connections(&self) -> usize {
        self.accepted.load(SeqCst)
    }

    /// New connections go to this server.
    pub fn lead_to(&self, server: &Url) {
        self.faults.send_modify(|faults| faults.port = server.port().unwrap());
    }

    /// Closes every connection, new ones too.
    pub fn cut(&self) {
        self.faults.send_modify(|faults| faults.cut_below = usize::MAX);
    }

    /// Passes nothing either way, on new connections too.
    pub fn silence(&self) {
        self.hold(usize::MAX, usize::MAX);
    }

    /// Passes nothing on the connections that are open now.
    pub fn silence_open_connections(&self) {
        self.hold(self.connections(), self.connections());
    }

    /// Passes no request on one connection. They are numbered from 0.
    pub fn hold_connection(&self, number: usize) {
        self.faults.send_modify(|faults| faults.held_connection = Some(number));
    }

    /// The server hears everything, but its answers are held back.
    pub fn hold_answers(&self) {
        self.hold(0, usize::MAX);
    }

    /// Swaps some bytes for as many others, wherever one read has them whole.
    pub fn replace(&self, old: &'static [u8], new: &'static [u8]) {
        self.faults.send_modify(|faults| faults.replacement = Some((old, new)));
    }

    pub fn heal(&self) {
        let open = self.connections();
        self.faults.send_modify(|faults| {
            *faults = Faults {
                port: faults.port,
                cut_below: faults.cut_below.min(open),
                ..Faults::default()
            }
        });
    }

    fn hold(&self, requests_held_below: usize, answers_held_below: usize) {
        self.faults.send_modify(|faults| {
            *faults = Faults { requests_held_below, answers_held_below, ..*faults }
        });
    }
}

async fn connect(mut client: TcpStream, number: usize, mut faults: watch::Receiver<Faults>) {
    let port = faults.borrow().port;
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)).await else { return };
    let _ = (client.set_nodelay(true), server.set_nodelay(true));
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let requests = pass(from_client, to_server, faults.clone(), |faults| {
        number >= faults.requests_held_below && faults.held_connection != Some(number)
    });
    let answers =
        pass(from_server, to_client, faults.clone(), |faults| number >= faults.answers_held_below);
    tokio::select! {
        biased;
        () = async { drop(faults.wait_for(|faults| number < faults.cut_below).await) } => {}
        _ = requests => {}
        _ = answers => {}
    }
}

async fn pass(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut faults: watch::Receiver<Faults>,
    is_open: impl Fn(&Faults) -> bool,
) -> Option<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let length = from.read(&mut buffer).await.unwrap_or(0);
        let replacement = faults.wait_for(&is_open).await.ok()?.replacement;
        if let Some((old, new)) = replacement {
            while let Some(at) = buffer[..length].windows(old.len()).position(|bytes| bytes == old)
            {
                buffer[at..at + new.len()].copy_from_slice(new);
            }
        }
        to.write_all(buffer.get(..length).filter(|bytes| !bytes.is_empty())?).await.ok()?;
    }
}
