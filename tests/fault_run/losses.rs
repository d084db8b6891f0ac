//! The faults in which the broker loses messages that it has confirmed, and tells nobody.

use reqwest::Method;
use serde_json::json;

use super::{Fault, events::KEY_OF_THE_POLICY, system::System};
use crate::support::{eventually, pause, until};

/// The consumers go away first, so that there is something to lose.
pub async fn strike(fault: Fault, system: &System, hold: u64) {
    let world = &system.world;
    let queues = Vec::from_iter(system.consumers.iter().map(|each| each.name.as_str()));
    // After an empty broker, publishing begins before every queue is back.
    for queue in &queues {
        until("it is declared", async || world.depth(queue).await.is_some()).await;
    }
    system.consumers.iter().for_each(|each| each.set_away(true));
    // An ordered queue may stay empty for a while, if an earlier fault took the heads of its lines. Those
    // of pull and push get none of the gateway's own messages.
    until("messages pile up", async || world.depth("amqp").await > Some(10)).await;
    let count = async |condition: &str| {
        let deliveries = "ackgate.deliveries WHERE subscription = 'amqp'";
        world.try_count(&format!("{deliveries} AND {condition}")).await.ok()
    };
    let healed = eventually("Postgres answers", async || count("history ? 'resends'").await).await;
    match fault {
        Fault::Purge => {
            for queue in &queues {
                let is_struck = async || world.purge(queue).await > 0 || *queue != "amqp";
                until("some are purged", is_struck).await;
            }
        }
        Fault::RecreateQueue => {
            for queue in &queues {
                world.recreate(queue).await;
            }
        }
        Fault::DeleteBinding => {}
        Fault::DroppingPolicy => {
            let policy = json!({
                "max-length": 3, "overflow": "drop-head", "message-ttl": 300,
                "dead-letter-exchange": "nowhere", "dead-letter-routing-key": KEY_OF_THE_POLICY,
            });
            world
                .set_policy("^(amqp|pull|push|ordered-.*|ackgate\\.(wait|rejected).*)$", policy)
                .await;
        }
        Fault::LoseDisk => {
            let definitions = tempfile::NamedTempFile::with_suffix(".json").unwrap();
            let exported = world.manage(Method::GET, "definitions", json!({})).await;
            std::fs::write(&definitions, exported.to_string()).unwrap();
            let start = format!("start-with {}", definitions.path().display());
            for command in ["kill", "wipe", &start] {
                world.rabbitmq.command(command).await;
            }
        }
        _ => unreachable!("{fault:?} loses nothing"),
    }
    until("the queue lacks some", async || {
        // Any gateway that connects binds this again. The event needs no queue, so the broker confirms it.
        if fault == Fault::DeleteBinding {
            world.unbind("order.all", "amqp").await;
        }
        let awaited =
            count("status IN ('queued', 'retrying') AND (due_at < now() OR leased_at IS NOT NULL)")
                .await;
        // On a slow machine, healing may have filled the gap before this look at it.
        awaited > Some(world.depth("amqp").await.unwrap_or(0) + 5)
            || count("history ? 'resends'").await > Some(healed + 5)
    })
    .await;
    pause(hold).await;
    system.consumers.iter().for_each(|each| each.set_away(false));
    if fault == Fault::DroppingPolicy {
        world.delete("policies/VHOST/rude").await;
    }
}
