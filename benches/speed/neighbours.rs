//! A healthy subscription beside one that misbehaves.

use std::{collections::BTreeSet, time::Instant};

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    consuming::arrival,
    load::Load,
    publishing::ORDERS,
    report::Sample,
    support::{Endpoint, Gateway, World, pause},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Trouble {
    None,
    FullQueue,
    NoQuorum,
    Failing,
    HungPush,
    Searches,
}

/// The neighbour shares the topic `both` with a witness, which counts duplicates.
const WITNESS: &str = "[subscriptions.witness]\ntopics = ['both']\n";
const NEIGHBOUR: &str = "[subscriptions.rude]\ntopics = ['both', 'rude']\n";
const SEARCHERS: usize = 16;

async fn search(gateway: &Gateway, number: usize) {
    let filter = ["routing_key=none", "payload=nobodyatall", "error=none"][number % 3];
    loop {
        gateway.get(&format!("/messages?{filter}")).await.ok();
    }
}

/// The rate is that of single POSTs. The latencies are to an AMQP consumer, at 2,000 a second.
pub async fn measure(world: &World, load: Load, trouble: Trouble) -> Sample {
    let endpoint = Endpoint::new(move |_, _| async move {
        if trouble == Trouble::HungPush {
            pause(3_600_000).await;
        }
        500
    })
    .await;
    let push = format!("mode = 'push'\nurl = '{}'\nsecret_env = 'PUSH_SECRET'", endpoint.url);
    let is_pushed = matches!(trouble, Trouble::Failing | Trouble::HungPush);
    let settings = [ORDERS, WITNESS, NEIGHBOUR, if is_pushed { &push } else { "" }].concat();
    let gateway = world.gateway(&settings).await;
    match trouble {
        Trouble::FullQueue => world.set_policy("^rude$", json!({"max-length": 10})).await,
        Trouble::NoQuorum => {
            world.suspend("rude", true).await;
            gateway.send("both").await;
            gateway.until_logged("a queue confirms nothing").await;
        }
        Trouble::Failing => drop(gateway.send_many(&["rude"], 100_000).await),
        _ => {}
    }
    pause(1000).await;
    let mut shared = gateway.send_many(&["both"], 10_000).await.len();
    pause(5000).await;

    let healthy = async {
        let sent = load.send_to(&gateway.url).await;
        let started = Instant::now();
        while world.depth("orders").await < Some(sent.events) {
            assert!(started.elapsed().as_secs() < 300, "the healthy queue does not get them");
            pause(25).await;
        }
        let events_per_second = sent.sample().events_per_second;
        world.purge("orders").await;
        Sample { events_per_second, ..arrival(world, &gateway.url, load.paced()).await }
    };
    let trickle = async {
        loop {
            shared += gateway.send_many(&["both"], 10).await.len();
            pause(100).await;
        }
    };
    let searchers = if trouble == Trouble::Searches { SEARCHERS } else { 0 };
    let searches = join_all((0..searchers).map(|number| search(&gateway, number)));
    let sample = tokio::select! {
        sample = healthy => sample,
        _ = async { tokio::join!(trickle, searches) } => unreachable!(),
    };
    let copies = world.drain_ids("witness").await;
    let distinct = BTreeSet::from_iter(&copies).len();
    println!(
        "{trouble:?}: the witness got {distinct} of {shared}, and {} duplicates",
        copies.len() - distinct
    );
    if trouble == Trouble::NoQuorum {
        world.suspend("rude", false).await;
    }
    Sample { peak_mb: Some(gateway.peak_memory_mb()), ..sample }
}
