//! Servers that are some milliseconds away.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use url::Url;

use crate::{
    client::Client,
    load::Load,
    publishing,
    report::{Sample, median},
    support::{World, pause},
};

/// Gives a URL that leads to the server, whose answers come this much later. It uses threads,
/// because tokio's timers are up to a millisecond late.
fn far_away(server: &Url, round_trip: Duration) -> Url {
    let (listener, port) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.port().unwrap());
    let mut url = server.clone();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let server = TcpStream::connect(("127.0.0.1", port)).unwrap();
            let [mut from_client, mut to_client, mut from_server, mut to_server] =
                [&client, &client, &server, &server].map(|socket| {
                    socket.set_nodelay(true).unwrap();
                    socket.try_clone().unwrap()
                });
            let (on_the_way, arriving) = mpsc::channel::<(Instant, Vec<u8>)>();
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 18];
                while let Ok(length @ 1..) = from_client.read(&mut buffer)
                    && to_server.write_all(&buffer[..length]).is_ok()
                {}
                to_server.shutdown(Shutdown::Both)
            });
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 18];
                while let Ok(length @ 1..) = from_server.read(&mut buffer) {
                    let _ =
                        on_the_way.send((Instant::now() + round_trip, buffer[..length].to_vec()));
                }
            });
            thread::spawn(move || {
                for (at, bytes) in arriving {
                    thread::sleep(at - Instant::now());
                    let _ = to_client.write_all(&bytes);
                }
                to_client.shutdown(Shutdown::Both)
            });
        }
    });
    url
}

/// `variable` names the server's URL. Also prints the time to the 202 at low load.
pub async fn measure(world: &World, load: Load, variable: &str, milliseconds: u64) -> Sample {
    let server = if variable == "AMQP_URL" { &world.amqp_url } else { &world.database_url };
    let url = far_away(server, Duration::from_millis(milliseconds));
    let gateway = world.launch(&publishing::settings("")).env(variable, url).connected().await;
    let sample = publishing::through(world, &gateway, load.crowded()).await;
    let (mut client, mut times) = (Client::connect(&gateway.url).await, Vec::new());
    for n in 0..40 {
        pause(30).await;
        let started = Instant::now();
        client.post("/topics/order.a", &format!("idempotency-key: {n}\r\n"), "1").await;
        times.push(started.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    println!(
        "{variable} {milliseconds} ms away: a lone 202 takes {:.1} ms",
        median(&times).unwrap()
    );
    sample
}
