//! Takes the consumers down for a whole storm, and for longer than their ladder. No good message may die of that.

use futures_util::future::join_all;

use super::{events, system::System};
use crate::support::{Consumer, Health, pause, until};

/// Several ladders.
const SHORTEST_MS: u64 = 4000;

pub async fn during<T>(system: &System, storm: impl Future<Output = T>) -> T {
    // These two may get too few messages to show an outage by.
    let is_busy = |each: &&Consumer| ![events::BACKFILLED, events::FOLLOWER].contains(&&*each.name);
    let consumers = Vec::from_iter(system.consumers.iter().filter(is_busy));
    join_all(consumers.iter().map(|consumer| take_down(consumer, system))).await;
    let (outcome, ()) = tokio::join!(storm, pause(SHORTEST_MS));
    consumers.iter().for_each(|consumer| consumer.set_health(Health::Up));
    outcome
}

/// With a ladder as short as this run's, the first messages could die before five had failed. So some pile up first.
async fn take_down(consumer: &Consumer, system: &System) {
    consumer.set_health(Health::Hung);
    until("enough messages hang", async || consumer.hung() >= 6).await;
    consumer.set_health(Health::Down);
    let name = &consumer.name;
    let failing =
        format!("ackgate.streaks WHERE subscription = '{name}' AND failing_since IS NOT NULL");
    system.world.until_count(&failing, 1).await;
}
