//! Working with five million finished messages: a backfill, and a search of every payload.

use std::time::Instant;

use reqwest::Method;
use serde_json::json;

use crate::{
    client::KEY,
    load::Load,
    publishing,
    report::Sample,
    support::{Answer, Gateway, World, pause},
};

const BACKFILLED: usize = 1_000_000;

/// From the call until the new subscription has them all, while live events go on at 100 a second.
pub async fn backfill(world: &World) -> Sample {
    let name = format!("new{}", rand::random::<u32>());
    let settings = format!(
        "{}[subscriptions.{name}]\ntopics = ['order.*']\nmode = 'pull'",
        crate::consuming::pulled()
    );
    let gateway = world.gateway(&settings).await;
    let oldest = "SELECT accepted_at + interval '1ms' * $1 FROM ackgate.events ORDER BY id LIMIT 1";
    let until: chrono::DateTime<chrono::Utc> = sqlx::query_scalar(oldest)
        .bind(BACKFILLED as f64)
        .fetch_one(&mut world.db().await)
        .await
        .unwrap();
    let (started, mut live) = (Instant::now(), 0);
    let call = async {
        let (mut cursor, mut matched) = (String::new(), 0);
        loop {
            let path = format!("/subscriptions/{name}/backfill?step_seconds=10{cursor}");
            let step = gateway.post(&path, json!({"until": until})).await.ok();
            matched += step["matched"].as_u64().unwrap() as usize;
            println!("Backfilled {matched}, in {:.0} MB", gateway.peak_memory_mb());
            let Some(next) = step["next_cursor"].as_str() else { return matched };
            cursor = format!("&cursor={next}");
        }
    };
    let mut call = std::pin::pin!(call);
    let matched = loop {
        tokio::select! {
            matched = &mut call => break matched,
            () = pause(100) => live += gateway.send_many(&["order.live"], 10).await.len(),
        }
    };
    world.until_outbox_is_empty().await;
    let events_per_second = matched as f64 / started.elapsed().as_secs_f64();
    assert_eq!(matched, BACKFILLED);
    assert_eq!(world.count("ackgate.deliveries WHERE status = 'queued'").await, matched + 2 * live);
    world.sql(&format!("DELETE FROM ackgate.subscriptions WHERE name = '{name}'; DELETE FROM ackgate.deliveries WHERE status = 'queued'")).await;
    Sample { events_per_second, peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}

/// Single POSTs while a search that finds nothing pages to its end. Prints the rate without it too.
pub async fn beside_a_search(world: &World, load: Load) -> Sample {
    let gateway = world.gateway(&publishing::settings("")).await;
    let send = async || {
        world.purge("orders").await;
        publishing::through(world, &gateway, load.clone()).await
    };
    let before = send().await;
    let (sample, ()) = tokio::join!(send(), search(&gateway));
    let after = send().await;
    let alone = (before.events_per_second + after.events_per_second) / 2.0;
    println!(
        "Single POSTs kept {:.2} of their {alone:.0} a second",
        sample.events_per_second / alone
    );
    sample
}

async fn search(gateway: &Gateway) {
    let (started, mut cursor, mut pages) = (Instant::now(), String::new(), 1);
    loop {
        let request = gateway
            .request(Method::GET, &format!("/messages?payload=customer.id=nobodyatall{cursor}"));
        let page = Answer::to(request.bearer_auth(KEY)).await.ok();
        let Some(next) = page["next_cursor"].as_str() else { break };
        (cursor, pages) = (format!("&cursor={next}"), pages + 1);
    }
    println!("The search took {pages} pages and {:.0?}", started.elapsed());
}
