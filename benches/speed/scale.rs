//! Many subscriptions, one event to many, and large payloads.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    baselines::Bridge,
    consuming::{pulled, pullers_of, until_consumed},
    load::{self, Load},
    publishing::until_published,
    report::Sample,
    support::{Gateway, World, pause},
};

const MANY: u32 = 300;
const FAN_OUT: usize = 20;
const IDLE_FOR: Duration = Duration::from_secs(20);
const FLOOD_FOR: Duration = Duration::from_secs(15);

/// The processor time that the gateway's threads have used.
fn busy_for(gateway: &Gateway) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{}/task", gateway.pid())).unwrap();
    let nanoseconds = threads.filter_map(|thread| {
        let stat = std::fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        stat.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanoseconds.sum())
}

/// Also prints what a start and idling cost, and what the bridge makes of the same queues.
pub async fn many_subscriptions(world: &World, load: Load) -> Sample {
    let section = |n| format!("[subscriptions.s{n}]\ntopics = ['order.{n:08}']\n");
    let settings = String::from_iter((0..MANY).map(section));
    let start = async |which| {
        let started = Instant::now();
        let gateway = world.launch(&settings).listening().await;
        gateway.get("/readyz").await.ok();
        let ready = started.elapsed();
        while !gateway.log().contains("connected to the broker") {
            assert!(started.elapsed().as_secs() < 900, "it does not connect");
            pause(50).await;
        }
        println!("{which} start: ready in {ready:.1?}, publishing in {:.1?}", started.elapsed());
        gateway
    };
    start("The first").await.terminate().await;
    let gateway = start("A later").await;
    pause(5000).await;
    let before = busy_for(&gateway);
    tokio::time::sleep(IDLE_FOR).await;
    let share = (busy_for(&gateway) - before).div_duration_f64(IDLE_FOR) * 100.0;
    let connections = world.manage(Method::GET, "vhosts/VHOST/connections", json!({})).await;
    println!(
        "Idle at {share:.1}% of a core, on {} connections",
        connections.as_array().unwrap().len()
    );

    let load = load.with_topics(MANY);
    let sent = load.send_to(&gateway.url).await;
    until_published(world).await;
    let sample = Sample { peak_mb: Some(gateway.peak_memory_mb()), ..sent.sample() };
    drop(gateway);
    println!("The bridge: {}", load.send_to(&Bridge::to(world).address).await.sample());
    sample
}

/// Its rate is in deliveries.
pub async fn fan_out(world: &World, load: Load) -> Sample {
    let names = Vec::from_iter((0..FAN_OUT).map(|n| format!("s{n}")));
    let settings = String::from_iter(names.iter().map(|name| pulled().replace("orders", name)));
    let gateway = world.gateway(&settings).await;
    let _pullers = pullers_of(&gateway, &names, drop);
    let sample = until_consumed(world, &gateway, load).await;
    Sample { events_per_second: sample.events_per_second * FAN_OUT as f64, ..sample }
}

/// Payloads of 1 MiB from 256 connections, which 50 workers pull.
pub async fn large_payloads(world: &World) -> Sample {
    let gateway = world.gateway(&pulled()).await;
    let (body, started) = (bytes::Bytes::from(load::payload(1 << 20)), Instant::now());
    let send = async |_| {
        let mut refused = 0;
        while started.elapsed() < FLOOD_FOR {
            let request = gateway.request(Method::POST, "/topics/order.a").body(body.clone());
            // The gateway may hang up on a body that it has refused.
            let status = request.send().await.map_or(503, |answer| answer.status().as_u16());
            if status != 202 {
                assert_eq!(status, 503);
                refused += 1;
                pause(1000).await;
            }
        }
        refused
    };
    let work = async |_| {
        loop {
            let pulled = gateway.consume("pull", json!({"max": 10, "wait_seconds": 1})).await.ok();
            let ids =
                pulled["messages"].as_array().unwrap().iter().map(|it| it["message_id"].clone());
            gateway.consume("ack", json!({"message_ids": Value::from_iter(ids)})).await.ok();
        }
    };
    let flood = async {
        let refused: usize = join_all((0..256).map(send)).await.into_iter().sum();
        world.until_count("ackgate.deliveries", 0).await;
        println!("{refused} requests were refused");
    };
    tokio::select! {
        () = flood => {}
        _ = join_all((0..50).map(work)) => {}
    }
    let events_per_second =
        world.count("ackgate.events").await as f64 / started.elapsed().as_secs_f64();
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}
