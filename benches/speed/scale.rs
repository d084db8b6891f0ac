//! Many subscriptions, one event to many, and large payloads.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use nix::unistd::Pid;
use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    baselines::Bridge,
    consuming::{pulled, pullers_of, until_consumed},
    load::{self, Load},
    processes::processor_time,
    publishing::until_published,
    report::Sample,
    support::{World, pause},
};

const MANY: u32 = 300;
const FAN_OUT: usize = 20;
const IDLE_FOR: Duration = Duration::from_secs(20);
const FLOOD_FOR: Duration = Duration::from_secs(15);

/// Also prints what a start costs, and what the bridge makes of the same queues.
pub async fn many_subscriptions(world: &World, load: Load) -> Sample {
    let section = |n| format!("[subscriptions.s{n}]\ntopics = ['order.{n:08}']\n");
    let settings = String::from_iter((0..MANY).map(section));
    let start = async |which| {
        let started = Instant::now();
        let gateway = world.launch(&settings).listening().await;
        gateway.get("/readyz").await.ok();
        let ready = started.elapsed();
        let last = gateway.send(&format!("order.{:08}", MANY - 1)).await;
        gateway.until_status(&last, "published").await;
        let publishing = started.elapsed();
        while !gateway.log().contains("connected to the broker") {
            assert!(started.elapsed().as_secs() < 900, "it does not connect");
            pause(50).await;
        }
        println!(
            "{which} start: ready in {ready:.1?}, publishing in {publishing:.1?}, all declared in {:.1?}",
            started.elapsed()
        );
        gateway
    };
    start("The first").await.terminate().await;
    let gateway = start("A later").await;

    let load = load.with_topics(MANY);
    let sent = load.send_to(&gateway.url).await;
    until_published(world).await;
    let sample = Sample { peak_mb: Some(gateway.peak_memory_mb()), ..sent.sample() };
    // The broker lists a connection only some seconds after it was opened.
    let connections = world.manage(Method::GET, "vhosts/VHOST/connections", json!({})).await;
    println!("{} connections to the broker", connections.as_array().unwrap().len());
    drop(gateway);
    println!("The bridge: {}", load.send_to(&Bridge::to(world).address).await.sample());
    sample
}

/// Prints what it costs to keep a pull waiting on each of many subscriptions.
pub async fn idle_pulls(world: &World) -> Sample {
    let names = Vec::from_iter((0..MANY).map(|n| format!("s{n}")));
    let settings = String::from_iter(names.iter().map(|name| pulled().replace("orders", name)));
    let gateway = world.gateway(&settings).await;
    let _pullers = pullers_of(&gateway, &names, drop);
    pause(5000).await;
    let sessions = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'ackgate'";
    let times = async || {
        let sessions: Vec<i32> =
            sqlx::query_scalar(sessions).fetch_all(&mut world.db().await).await.unwrap();
        let all = sessions.into_iter().map(Pid::from_raw).chain([gateway.pid()]);
        HashMap::<_, _>::from_iter(all.map(|process| (process, processor_time(process))))
    };
    let before = times().await;
    tokio::time::sleep(IDLE_FOR).await;
    let mut after = times().await;
    after
        .iter_mut()
        .for_each(|(process, time)| *time -= before.get(process).copied().unwrap_or_default());
    let percent = |time: Duration| time.div_duration_f64(IDLE_FOR) * 100.0;
    let (own, postgres) =
        (percent(after.remove(&gateway.pid()).unwrap()), percent(after.values().sum()));
    println!(
        "Idle, the gateway takes {own:.2}% of a core, and its sessions in Postgres {postgres:.2}%"
    );
    Sample { peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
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
