//! Databases that already hold a great deal, filled by SQL because that is quickest.

use std::time::Instant;

use crate::{
    Options,
    client::KEY,
    consuming, healing,
    load::{self, Load},
    polling::{self, Read},
    publishing,
    report::{Sample, median},
    support::{Answer, World},
};

const SMALL: usize = 500_000;
pub const LARGE: usize = 5_000_000;
/// A day ago, and a millisecond apart.
const START: &str = "(date_trunc('day', now()) - interval '1 day')";
/// One in a thousand is dead.
const FINISHED: &str = "a AS (
    INSERT INTO ackgate.tracker (message_id, subscription, attempts, ended_at)
    SELECT id, name, 1, at FROM new, unnest(ARRAY['', 'orders']) AS name
    WHERE name = '' OR n % 1000 > 0 ORDER BY id
), b AS (
    INSERT INTO ackgate.deliveries (message_id, subscription, status, attempts, due_at, open_since, rank, event_bytes, history)
    SELECT id, 'orders', 'dead', 1, at, at, 4, 512,
        jsonb_build_object('failures', jsonb_build_array(jsonb_build_object('attempt', 1, 'at', at, 'error', 'bad')))
    FROM new WHERE n % 1000 = 0
)";

/// Adds messages `numbers`. `rows` are further statements over them, as `new`.
pub async fn fill(world: &World, numbers: std::ops::Range<usize>, deliver_at: &str, rows: &str) {
    fill_with(&load::payload(512), world, numbers, deliver_at, rows).await;
}

async fn fill_with(
    payload: &str,
    world: &World,
    numbers: std::ops::Range<usize>,
    deliver_at: &str,
    rows: &str,
) {
    for first in numbers.clone().step_by(250_000) {
        let last = (first + 250_000).min(numbers.end) - 1;
        let sql = format!(
            "WITH new AS MATERIALIZED (
                SELECT n, at, (lpad(to_hex((extract(epoch FROM at) * 1000)::bigint), 12, '0') || '7000' || lpad(to_hex(n), 16, '8'))::uuid AS id
                FROM generate_series({first}, {last}) AS n, LATERAL (SELECT {START} + n * interval '1ms') AS times (at)
            ), {rows}
            INSERT INTO ackgate.events (id, accepted_at, deliver_at, priority, source, exchange, routing_key, correlation_id, idempotency_key, payload)
            SELECT id, at, {deliver_at}, 4, 'sql', 'events', 'order.' || n % 100,
                CASE WHEN n % 10 = 0 THEN 'c' || n END, CASE WHEN n % 10 = 0 THEN 'k' || n END, '{payload}' FROM new"
        );
        world.sql(&sql).await;
    }
    world.sql("VACUUM ANALYZE").await;
    world.sql("CHECKPOINT").await;
}

/// Messages that are due at `due_at`.
pub async fn unsent(world: &World, count: usize, due_at: &str) {
    world.gateway(&publishing::settings("")).await.terminate().await;
    let rows = format!(
        "a AS (
            INSERT INTO ackgate.outbox (message_id, due_at, event_bytes, flow, lane, status, routed_under)
            SELECT id, {due_at}, 512, ackgate.flow('order', {due_at} > now()), CASE WHEN {due_at} > now() THEN 'routing' ELSE 'live' END,
                CASE WHEN {due_at} > now() THEN 'scheduled' ELSE 'pending' END, catalog_version
            FROM new, ackgate.deployment
        ), b AS (
            INSERT INTO ackgate.tracker (message_id, subscription, status, attempts, ended_at)
            SELECT id, 'orders', 'untracked', 0, at FROM new WHERE {due_at} <= now()
        )"
    );
    fill(world, 0..count, due_at, &rows).await;
}

/// Messages that were published to the subscription `orders`, and that it has yet to consume.
pub async fn open(world: &World, count: usize) {
    world.gateway(&healing::with_receipts()).await.terminate().await;
    let rows = "a AS (
        INSERT INTO ackgate.tracker (message_id, subscription, status, attempts, ended_at)
        SELECT id, '', NULL, 1, at FROM new
    ), b AS (
        INSERT INTO ackgate.deliveries (message_id, subscription, status, due_at, open_since, sent_after, rank, event_bytes)
        SELECT id, 'orders', 'queued', at, at, at, 4, 512 FROM new
    )";
    fill(world, 0..count, "NULL", rows).await;
}

/// Fills a database with five million finished messages, and prints how long look-ups take at a
/// tenth of that and at the end.
pub async fn finished(world: &World) {
    drop(world.gateway(&consuming::pulled()).await);
    let empty = healing::costs(world).await;
    fill(world, 0..SMALL, "NULL", FINISHED).await;
    let small = look_ups(world).await;
    fill(world, SMALL..LARGE, "NULL", FINISHED).await;
    println!("| Look-up | ms at {SMALL} | ms at {LARGE} | Ratio |\n|---|---|---|---|");
    for ((name, small), (_, large)) in small.into_iter().zip(look_ups(world).await) {
        println!("| `{name}` | {small:.1} | {large:.1} | {:.2} |", large / small);
    }
    println!("\n| Work | With none | With {LARGE} |\n|---|---|---|");
    for ((name, empty), (_, large)) in empty.into_iter().zip(healing::costs(world).await) {
        println!("| {name} | {empty:.1} | {large:.1} |");
    }
}

async fn look_ups(world: &World) -> Vec<(&'static str, f64)> {
    let gateway = world.gateway(&consuming::pulled()).await;
    let early = gateway.get("/messages?correlation_id=c250000").await.ok()["messages"][0].take();
    let mut medians = Vec::new();
    for name in [
        "/messages/ID",
        "/messages",
        "/messages?status=consumed",
        "/messages?status=published",
        "/messages?status=pending",
        "/messages?status=dead",
        "/messages?subscription=orders",
        "/messages?subscription=orders&status=dead",
        "/messages?routing_key=order.7",
        "/messages?routing_key=none",
        "/messages?correlation_id=c250000",
        "/messages?idempotency_key=k250000",
        "/messages?since=TIME",
        "/messages?until=TIME",
        "/messages?error=bad",
        "/stats",
        "/metrics",
    ] {
        let path = name
            .replace("ID", early["message_id"].as_str().unwrap())
            .replace("TIME", early["accepted_at"].as_str().unwrap());
        let mut times = Vec::new();
        for _ in 0..7 {
            // Past the cache, so that it is the counting that is timed.
            crate::support::pause(if name.starts_with("/messages") { 0 } else { 1100 }).await;
            let started = Instant::now();
            assert_eq!(gateway.get(&path).await.status, 200);
            times.push(started.elapsed().as_secs_f64() * 1e3);
        }
        times.sort_by(f64::total_cmp);
        medians.push((name, median(&times).unwrap()));
    }
    medians
}

/// Twenty million small messages, all consumed a day ago.
pub async fn full(world: &World) {
    drop(world.gateway(&consuming::pulled()).await);
    let consumed = "a AS (
        INSERT INTO ackgate.tracker (message_id, subscription, attempts, ended_at)
        SELECT id, name, 1, at FROM new, unnest(ARRAY['', 'orders']) AS name ORDER BY id
    )";
    fill_with(&load::payload(64), world, 0..20_000_000, "NULL", consumed).await;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Sending,
    Pulling,
    Polling,
}

/// With a `retention` of an hour, all of the stock is past it, and is deleted at least as fast as new messages come.
pub async fn beside(world: &World, options: &Options, work: Work, retention: &str) -> Sample {
    let settings = publishing::settings(if work == Work::Sending { "" } else { "mode = 'pull'" });
    let gateway = world.gateway(&format!("retention = '{retention}'\n{settings}")).await;
    let sample = match work {
        Work::Sending => publishing::through(world, &gateway, Load::single(options)).await,
        Work::Pulling => {
            let _pullers = consuming::pullers(&gateway, drop);
            consuming::until_consumed(world, &gateway, Load::single(options)).await
        }
        Work::Polling => polling::through(world, &gateway, options, Read::Status).await,
    };
    let metrics = gateway.request(reqwest::Method::GET, "/metrics").bearer_auth(KEY);
    let metrics = Answer::to(metrics).await.text;
    let counts = metrics.lines().filter(|line| {
        line.starts_with("ackgate_retention") || line.starts_with("ackgate_accepted")
    });
    eprintln!("{}", Vec::from_iter(counts).join(", "));
    sample
}
