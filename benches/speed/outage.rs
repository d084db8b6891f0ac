//! A consumer's outage with many messages open. It fails if a good message dies, or if a bad one does not.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::{
    consuming::until_nothing_is_open,
    report::Sample,
    support::{Attempt, Consumer, Health, MODES, Mode, Reply, World, pause, until},
};

const EVENTS: usize = 100_000;
const KEYS: usize = 1000;
const BAD: usize = 1000;
const LADDER: &str = "retry = ['1s', '2s']";
const TEN_LADDERS: Duration = Duration::from_secs(30);
const DEAD: &str = "ackgate.deliveries WHERE status = 'dead'";

pub async fn measure() -> Sample {
    let mut peak_mb = 0.0_f64;
    for (mode, is_ordered) in MODES.into_iter().flat_map(|mode| [(mode, false), (mode, true)]) {
        peak_mb = peak_mb.max(ride_out(mode, is_ordered).await);
    }
    Sample { peak_mb: Some(peak_mb), ..Sample::default() }
}

/// Gives the gateway's peak memory.
async fn ride_out(mode: Mode, is_ordered: bool) -> f64 {
    let world = World::new().await;
    let reply =
        |each: &Attempt| if each.routing_key == "order.bad" { Reply::Fail } else { Reply::Succeed };
    let mut consumer = Consumer::new(mode, reply).await;
    let gateway =
        world.gateway(&format!("{}{LADDER}\nordered = {is_ordered}", consumer.settings)).await;
    consumer.set_health(Health::Down);
    (0..4).for_each(|_| consumer.start(&world.amqp_url, &gateway.url));
    let keys = Vec::from_iter((0..KEYS).map(|key| key.to_string()));
    for _ in 0..EVENTS / KEYS {
        gateway.send_keyed(&Vec::from_iter(keys.iter().map(String::as_str))).await;
    }
    let began = Instant::now();
    pause(TEN_LADDERS.as_millis() as u64).await;
    gateway.until_state("failing").await;
    // Where failures are slow to record, the outage goes on until it would have killed most.
    let heads = if is_ordered { KEYS } else { EVENTS };
    while world.count("ackgate.deliveries WHERE attempts >= 3").await < heads / 2 {
        assert!(began.elapsed() < 20 * TEN_LADDERS, "few reach the end of their ladder");
        pause(2000).await;
    }
    let down_for = began.elapsed();

    let started = Instant::now();
    consumer.set_health(Health::Up);
    consumer.until_attempts(1).await;
    let first = started.elapsed();
    let no_death = async {
        while world.count(DEAD).await == 0 {
            pause(1000).await;
        }
    };
    tokio::select! {
        () = until_nothing_is_open(&world) => {}
        () = no_death => panic!("a good message has died"),
    }
    let all = started.elapsed();
    assert_eq!(world.count("ackgate.delivery_states WHERE status = 'consumed'").await, EVENTS);

    let started = Instant::now();
    gateway.send_many(&["order.bad", "order.good", "order.good"], 3 * BAD).await;
    until("the bad ones are dead", async || {
        gateway.post("/topics/order.good", json!(1)).await.id();
        world.count(DEAD).await == BAD
    })
    .await;
    println!(
        "{mode:?}, ordered = {is_ordered}: down for {down_for:.0?}. The first was consumed after {first:.1?}, \
        and all after {all:.1?}. {BAD} bad ones were dead after {:.1?}",
        started.elapsed()
    );
    gateway.peak_memory_mb()
}
