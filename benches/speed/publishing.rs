//! Events that the gateway has accepted and the broker has confirmed.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::{task::JoinSet, time::Instant};

use crate::{
    client::{Client, KEY},
    load::Load,
    report::Sample,
    stock,
    support::{Gateway, World, launch_release, pause},
};

pub const ORDERS: &str = "[subscriptions.orders]\ntopics = ['order.*']\n";
const WAITERS: usize = 1000;

/// With an API key, as in production. `more` goes into the subscription's section.
pub fn settings(more: &str) -> String {
    let hash = hex::encode(Sha256::digest(KEY));
    format!(
        "[keys.load]\nsha256 = '{hash}'\npublish = ['order.*']\nsubscriptions = ['orders']\noperator = true\n{ORDERS}{more}"
    )
}

pub async fn measure(world: &World, load: Load) -> Sample {
    through(world, &world.gateway(&settings("")).await, load).await
}

/// The same with release 0.2.0.
pub async fn measure_before(world: &World, load: Load) -> Sample {
    through(world, &launch_release(2, world, &settings("")).connected().await, load).await
}

/// Payloads of 20 fields, all required, in five kinds.
pub async fn with_fields(world: &World, load: Load, has_schema: bool) -> Sample {
    let kinds = [
        (json!("customer-00042"), json!({"type": "string", "pattern": "^[a-z]+-[0-9]+$"})),
        (json!("12 Long Street"), json!({"type": "string", "minLength": 1, "maxLength": 100})),
        (json!(1299), json!({"type": "integer", "minimum": 0})),
        (json!("paid"), json!({"enum": ["new", "paid", "shipped"]})),
        (json!(["red", "large"]), json!({"type": "array", "items": {"type": "string"}})),
    ];
    let fields = || (0..20).map(|n| format!("field_{n}")).zip(kinds.iter().cloned().cycle());
    let payload: Value = fields().map(|(name, (value, _))| (name, value)).collect();
    let schema = json!({
        "type": "object",
        "properties": Value::from_iter(fields().map(|(name, (_, rule))| (name, rule))),
        "required": Value::from_iter(fields().map(|(name, _)| name)),
        "additionalProperties": false,
    });
    let section =
        if has_schema { "[schemas.order]\ntopics = ['order.*']\nfile = 'order.json'" } else { "" };
    let gateway =
        world.launch(&settings(section)).file("order.json", &schema.to_string()).connected().await;
    through(world, &gateway, load.with_payload(&payload)).await
}

pub async fn through(world: &World, gateway: &Gateway, load: Load) -> Sample {
    let wal_before = wal_position(world).await;
    let sent = load.send_to(&gateway.url).await;
    let backlog = until_published(world).await;
    let sample = sent.sample();
    let wal_bytes = wal_position(world).await - wal_before;
    assert_eq!(world.depth("orders").await, Some(sent.events));
    Sample {
        peak_mb: Some(gateway.peak_memory_mb()),
        backlog: Some(backlog),
        wal_bytes_per_event: Some(wal_bytes / sent.events as f64),
        ..sample
    }
}

async fn wal_position(world: &World) -> f64 {
    let query = sqlx::query_scalar("SELECT (pg_current_wal_insert_lsn() - '0/0')::float8");
    query.fetch_one(&mut world.db().await).await.unwrap()
}

/// Gives how many were waiting at first, up to 100,000.
pub async fn until_published(world: &World) -> f64 {
    let mut db = world.db().await;
    let started = Instant::now();
    // Format 2 is measured too.
    let has_lanes = world.count("pg_tables WHERE tablename = 'lines'").await == 1;
    let mut waiting = async |limit: i64| -> i64 {
        let count = match has_lanes {
            true => "SELECT count(*) FROM (SELECT FROM unnest('{live,deferred,routing}'::text[]) AS wanted, generate_series(0, 95) AS turn, LATERAL (
                SELECT FROM ackgate.outbox WHERE lane = wanted AND flow = turn AND due_at < now() + '1h' ORDER BY due_at DESC LIMIT $1) AS due LIMIT $1) AS due",
            false => "SELECT count(*) FROM (SELECT FROM ackgate.outbox WHERE resend = ANY ('{f,t}') AND due_at < now() + '1h'
                ORDER BY resend DESC, due_at DESC LIMIT $1) AS due",
        };
        sqlx::query_scalar(count).bind(limit).fetch_one(&mut db).await.unwrap()
    };
    let backlog = waiting(100_000).await;
    while waiting(1).await > 0 {
        assert!(started.elapsed().as_secs() < 900, "the outbox does not drain");
        pause(25).await;
    }
    backlog as f64
}

pub async fn beside_waiters(world: &World, load: Load) -> Sample {
    let gateway = world.gateway(&settings("")).await;
    let mut waiters = JoinSet::new();
    for _ in 0..WAITERS {
        let mut client = Client::connect(&gateway.url).await;
        let path = "/topics/order.later?delay_seconds=86400&wait=consumed&timeout=120";
        waiters.spawn(async move { client.post(path, "", "1").await.len() });
    }
    world.until_count("ackgate.outbox", WAITERS).await;
    let sample = through(world, &gateway, load).await;
    assert!(waiters.try_join_next().is_none(), "a waiter was answered early");
    sample
}

/// From the link coming up until the last is confirmed.
pub async fn drain(world: &World, backlog: usize) -> Sample {
    stock::unsent(world, backlog, "at").await;
    let gateway = world.gateway(&settings("")).await;
    let started = Instant::now();
    until_published(world).await;
    let events_per_second = backlog as f64 / started.elapsed().as_secs_f64();
    assert_eq!(world.depth("orders").await, Some(backlog));
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}
