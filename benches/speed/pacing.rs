//! Push to an endpoint that takes only so many requests a second.

use crate::{
    publishing::ORDERS,
    report::Sample,
    support::{Endpoint, World, pause},
};

const SECONDS: usize = 30;

/// Prints a table, and gives the last of its rates.
pub async fn limited_endpoints() -> Sample {
    println!(
        "| The endpoint takes | `rate_limit` | Share of that reached | Refused for each taken |\n|---|---|---|---|"
    );
    let mut events_per_second = 0.0;
    for (limit, is_told) in [(5, false), (5, true), (500, false), (500, true)] {
        let (world, count) = (World::new().await, SECONDS * limit);
        let (endpoint, counts) = Endpoint::limited_to(limit).await;
        let rate_limit = if is_told { format!("rate_limit = {limit}") } else { String::new() };
        let settings = format!(
            "{ORDERS}mode = 'push'\nurl = '{}'\nsecret_env = 'PUSH_SECRET'\nretry = []\n{rate_limit}",
            endpoint.url
        );
        let (gateway, _other) = tokio::join!(world.gateway(&settings), world.gateway(&settings));
        let started = std::time::Instant::now();
        gateway.send_many(&["order.created"], count).await;
        while counts.lock().unwrap().taken.len() < count {
            assert!(started.elapsed().as_secs() < 300, "the endpoint has not had them all");
            pause(50).await;
        }
        events_per_second = count as f64 / started.elapsed().as_secs_f64();
        world
            .until_count(
                "ackgate.delivery_states WHERE status = 'consumed' AND attempts = 1",
                count,
            )
            .await;
        let refused = counts.lock().unwrap().refused as f64 / count as f64;
        println!(
            "| {limit} | {is_told} | {:.2} | {refused:.3} |",
            events_per_second / limit as f64
        );
    }
    Sample { events_per_second, ..Sample::default() }
}
