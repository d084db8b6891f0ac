//! What the broker allows, and what a bridge that stores nothing makes of it. Both send the same
//! properties to the same kind of queue as the gateway does.

use std::{
    convert::Infallible,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    time::Instant,
};

use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use lapin::{
    BasicProperties, Channel, Connection,
    options::BasicPublishOptions,
    types::{AMQPValue, FieldTable},
};
use nix::unistd::Pid;
use serde_json::value::RawValue;
use tokio::net::TcpSocket;
use uuid::Uuid;

use crate::{
    Options,
    load::{self, Load},
    publishing::ORDERS,
    report::Sample,
    support::World,
};

async fn declare_queue(world: &World) {
    world.gateway(ORDERS).await.terminate().await;
}

async fn publish(channel: &Channel, routing_key: &str, payload: &[u8]) -> Uuid {
    let id = Uuid::now_v7();
    let mut headers = FieldTable::default();
    let traceparent = format!("00-{}-{:016x}-00", id.simple(), id.as_u64_pair().1);
    headers.insert("traceparent".into(), AMQPValue::LongString(traceparent.into()));
    let properties = BasicProperties::default()
        .with_delivery_mode(2)
        .with_message_id(id.to_string().into())
        .with_content_type("application/json".into())
        .with_timestamp(chrono::Utc::now().timestamp().unsigned_abs())
        .with_priority(4)
        .with_headers(headers);
    let options = BasicPublishOptions { mandatory: true, immediate: false };
    let confirm =
        channel.basic_publish("events".into(), routing_key.into(), options, payload, properties);
    assert!(confirm.await.unwrap().await.unwrap().is_ack());
    id
}

pub async fn broker_limit(world: &World, options: &Options) -> Sample {
    declare_queue(world).await;
    let channel = world.channel().await;
    let payload = load::payload(options.payload_bytes);
    let started = Instant::now();
    let publishes = std::iter::from_fn(|| {
        (started.elapsed() < options.time)
            .then(|| publish(&channel, "order.created", payload.as_bytes()))
    });
    let events = stream::iter(publishes).buffer_unordered(1024).count().await;
    let events_per_second = events as f64 / started.elapsed().as_secs_f64();
    assert_eq!(world.depth("orders").await, Some(events));
    Sample { events_per_second, ..Sample::default() }
}

pub async fn management_api(world: &World, options: &Options) -> Sample {
    declare_queue(world).await;
    let port = world.rabbitmq.management.as_ref().unwrap().port().unwrap();
    let sent = Load::for_management_api(world, options).send_to(&format!("127.0.0.1:{port}")).await;
    let sample = sent.sample();
    assert_eq!(world.depth("orders").await, Some(sent.events));
    sample
}

/// Ends when its input closes, which is when this is dropped.
pub struct Bridge {
    pub address: String,
    process: Child,
}

impl Bridge {
    pub async fn start(world: &World) -> Self {
        declare_queue(world).await;
        Self::to(world)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id() as i32)
    }

    /// For queues that are there already.
    pub fn to(world: &World) -> Self {
        let mut process = Command::new(std::env::current_exe().unwrap())
            .args(["--bridge-to", world.amqp_url.as_str()])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        Self { address: lines.next().unwrap().unwrap(), process }
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        let _ = self.process.wait();
    }
}

pub async fn bridge(world: &World, load: Load) -> Sample {
    let bridge = Bridge::start(world).await;
    let sent = load.send_to(&bridge.address).await;
    let sample = sent.sample();
    assert_eq!(world.depth("orders").await, Some(sent.events));
    sample
}

/// Bare hyper, with no router, validation or limits.
pub async fn serve_bridge(amqp_url: &str) {
    std::thread::spawn(|| {
        let _ = std::io::stdin().lines().count();
        std::process::exit(0)
    });
    let connection = Connection::connect(amqp_url, Default::default()).await.unwrap();
    let channel: &Channel = Box::leak(Box::new(connection.create_channel().await.unwrap()));
    channel.confirm_select(Default::default()).await.unwrap();
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(4096).unwrap();
    println!("{}", listener.local_addr().unwrap());
    while let Ok((stream, _)) = listener.accept().await {
        stream.set_nodelay(true).unwrap();
        let service = service_fn(move |request| forward(channel, request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    }
}

async fn forward(
    channel: &Channel,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    #[derive(serde::Deserialize)]
    struct Envelope<'a> {
        routing_key: &'a str,
        payload: &'a RawValue,
    }
    let body = request.collect().await.unwrap().to_bytes();
    let event: Envelope = serde_json::from_slice(&body).unwrap();
    let id = publish(channel, event.routing_key, event.payload.get().as_bytes()).await;
    let answer = Response::builder().status(202).header("content-type", "application/json");
    Ok(answer.body(format!(r#"{{"message_id":"{id}"}}"#)).unwrap())
}
