//! From the first release to this one and back, an instance at a time, under load and on a full database.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::Instant,
};

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    report::Sample,
    stock,
    support::{
        Attempt, Consumer, Gateway, MODES, Proxy, Reply, World, client, launch_first_release,
        pause, until,
    },
};

const SENDERS: usize = 8;
const LEASES: usize = 100;
/// Nobody but this module pulls from `orders`, whose leases stay open from first to last.
const LEASED: &str = "[subscriptions.orders]\ntopics = ['leased']\nmode = 'pull'\nlease = '1h'\n";

/// One in ten fails once, so retries are always waiting.
fn reply(attempt: &Attempt) -> Reply {
    if attempt.number == 1 && attempt.payload.ends_with(b"0") {
        Reply::Fail
    } else {
        Reply::Succeed
    }
}

/// Its latencies are those of the 202s, and it prints the slowest. Any other answer ends the run.
pub async fn measure(world: &World) -> Sample {
    let mut consumers = join_all(MODES.map(|mode| Consumer::new(mode, reply))).await;
    let sections = consumers.iter().map(|each| format!("{}retry = ['15s']\n", each.settings));
    let settings = String::from_iter(sections) + LEASED;
    let old = || launch_first_release(world, &settings).connected();
    let mut gateways = [old().await, old().await];
    stock::finished_and_being_vacuumed(world).await;
    let fronts =
        join_all(gateways.iter().map(async |it| Proxy::to(&it.url.parse().unwrap()).await)).await;
    for front in &fronts {
        let url = front.url.as_str().trim_end_matches('/');
        consumers.iter_mut().for_each(|each| each.start(&world.amqp_url, url));
    }
    let leased = gateways[0].send_many(&["leased"], LEASES).await;
    gateways[0].pull(LEASES).await;

    // The senders stand in for a load balancer, which takes an instance out before it is stopped.
    let in_service = tokio::sync::RwLock::new(gateways.each_ref().map(|it| it.url.clone()));
    let (accepted, latencies, is_done) =
        (RefCell::new(BTreeSet::new()), RefCell::new(Vec::new()), Cell::new(false));
    let send = async |sender: usize| {
        let client = client();
        for number in (0..).take_while(|_| !is_done.get()) {
            let (started, urls) = (Instant::now(), in_service.read().await);
            let request = client.post(format!("{}/topics/order.a", urls[sender % 2])).json(&number);
            let id = crate::support::Answer::to(request).await.id();
            drop(urls);
            accepted.borrow_mut().insert(id);
            latencies.borrow_mut().push(started.elapsed());
            pause(20).await;
        }
    };
    let mut replace = async |place: usize, next: Gateway| {
        in_service.write().await[place].clone_from(&next.url);
        fronts[place].lead_to(&next.url.parse().unwrap());
        let mut former = std::mem::replace(&mut gateways[place], next);
        assert!(
            former.terminate().await.success() && !former.log().contains("ERROR"),
            "{}",
            former.log()
        );
        pause(5000).await;
    };
    let upgrade = async {
        let retrying = "ackgate.deliveries WHERE status = 'retrying'";
        until("retries are waiting", async || world.count(retrying).await > 100).await;
        println!("Autovacuums under way: {}", world.count("pg_stat_progress_vacuum").await);
        for place in [0, 1] {
            let started = Instant::now();
            let new = world.gateway(&settings).await;
            println!("A new instance is connected after {:.1?}", started.elapsed());
            replace(place, new).await;
        }
        for place in [0, 1] {
            replace(place, old().await).await;
        }
        is_done.set(true);
    };
    let started = Instant::now();
    tokio::join!(join_all((0..SENDERS).map(send)), upgrade);
    let (accepted, latencies) = (accepted.into_inner(), latencies.into_inner());
    let events_per_second = accepted.len() as f64 / started.elapsed().as_secs_f64();

    assert_eq!(gateways[1].consume("ack", json!({"message_ids": leased})).await.status, 200);
    let first = leased.iter().min().unwrap();
    world
        .until_count(&format!("ackgate.tracker WHERE id >= '{first}' AND status <> 'consumed'"), 0)
        .await;
    for consumer in &consumers {
        let succeeded =
            consumer.attempts().into_iter().filter(|each| reply(each) == Reply::Succeed);
        assert!(
            accepted == succeeded.map(|each| each.id).collect(),
            "{} lacks some",
            consumer.name
        );
    }
    let slowest = latencies.iter().max().unwrap();
    println!(
        "All {} were accepted and consumed; the slowest 202 took {slowest:.0?}",
        accepted.len()
    );
    Sample { events_per_second, ..Sample::default() }.with_latencies(latencies)
}
