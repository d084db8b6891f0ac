//! Handlers that finish each message with a result and a further event.

use std::time::Instant;

use futures_util::future::join_all;
use serde_json::{Value, json, value::to_raw_value};
use tokio::task::JoinSet;

use crate::{
    Options,
    consuming::{PULLERS, Puller, pulled, pullers, until_consumed, until_nothing_is_open},
    load::{self, Load},
    publishing::settings,
    report::Sample,
    support::{Gateway, Program, World, pause},
};

const EVENTS: usize = 100_000;
const NEXT: &str = "[subscriptions.next]\ntopics = ['next']\n";

fn payload(options: &Options) -> Value {
    load::payload(options.payload_bytes).parse().unwrap()
}

fn emitters(gateway: &Gateway, options: &Options) -> JoinSet<()> {
    let events = json!([{"routing_key": "next", "payload": payload(options)}]);
    let [result, events] = [json!({"invoice": 123_456, "state": "paid"}), events]
        .map(|value| &*Box::leak(to_raw_value(&value).unwrap()));
    let pull = async move |url: String| {
        let mut puller = Puller::connect(&url, "orders", 100, 1).await;
        loop {
            puller.pull().await;
            puller.finish_with(result, events);
        }
    };
    (0..PULLERS).map(|_| pull(gateway.url.clone())).collect()
}

async fn assert_each_has_emitted_one(world: &World) {
    let emitted = world.count("ackgate.events WHERE caused_by IS NOT NULL").await;
    assert_eq!(2 * emitted, world.count("ackgate.events").await);
}

/// The rate is of the events that were sent. The clock stops when those that they caused are confirmed too.
pub async fn beside_senders(world: &World, load: Load, options: &Options) -> Sample {
    let settings = settings("mode = 'pull'").replace("publish = [", "publish = ['next', ");
    let gateway = world.gateway(&format!("{settings}\n{NEXT}")).await;
    let _emitters = emitters(&gateway, options);
    let sample = until_consumed(world, &gateway, load).await;
    assert_each_has_emitted_one(world).await;
    sample
}

pub async fn from_a_backlog(world: &World, options: &Options, emits: bool) -> Sample {
    let gateway = world.gateway(&format!("{}{NEXT}", pulled())).await;
    let batch = json!(vec![json!({"routing_key": "order.a", "payload": payload(options)}); 1000]);
    for _ in 0..EVENTS / 1000 {
        gateway.post("/events/batch", batch.clone()).await.ids();
    }
    world.until_outbox_is_empty().await;

    let started = Instant::now();
    let _pullers = if emits { emitters(&gateway, options) } else { pullers(&gateway, drop) };
    until_nothing_is_open(world).await;

    let events_per_second = EVENTS as f64 / started.elapsed().as_secs_f64();
    if emits {
        assert_each_has_emitted_one(world).await;
    }
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}

/// Each step is one of the clients' workers. It fails unless each step has exactly one event for each input.
pub async fn chain(world: &World) -> Sample {
    let section = |step| {
        format!(
            "[subscriptions.step{step}]\ntopics = ['step.{step}']\nmode = 'pull'\nlease = '3s'\n"
        )
    };
    let last = "[subscriptions.end]\ntopics = ['step.3']\n";
    let gateway = world.gateway(&(String::from_iter((0..3).map(section)) + last)).await;
    let started = Instant::now();
    gateway.send_many(&["step.0"], EVENTS).await;
    let mut kills = [0; 3];
    let workers =
        [("python3", "py", "plain"), ("node", "mjs", "client"), ("python3", "py", "asyncio")];
    let supervise = async |(step, ((program, language, kind), kills)): (usize, (_, &mut usize))| {
        let (script, step) = (format!("benches/speed/workers/worker.{language}"), step.to_string());
        loop {
            let worker = Program::new(program, &[&script, kind, "100", &step]);
            let mut worker = worker.env("ACKGATE_URL", &gateway.url).start();
            pause(rand::random_range(500..4000)).await;
            worker.process.kill().await.unwrap();
            *kills += 1;
        }
    };
    tokio::select! {
        _ = join_all(workers.into_iter().zip(&mut kills).enumerate().map(supervise)) => unreachable!(),
        () = until_nothing_is_open(world) => {}
    }
    let events_per_second = EVENTS as f64 / started.elapsed().as_secs_f64();

    let inputs = "(SELECT FROM ackgate.events GROUP BY routing_key, convert_from(payload, 'UTF8')::jsonb -> 'n'
        HAVING count(*) = 1) AS once";
    assert_eq!([world.count(inputs).await, world.count("ackgate.events").await], [4 * EVENTS; 2]);
    let again = world.count("ackgate.tracker WHERE subscription <> '' AND attempts > 1").await;
    println!(
        "Each step has one event for each input, after {kills:?} kills. {again} were leased again\n"
    );
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}
