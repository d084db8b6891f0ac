//! Removes a subscription, a topic or a delay from Postgres and from the broker.

use serde_json::json;

use crate::{
    broker::{
        Editor,
        topology::{self, Destination, Part},
    },
    model::{Source, lifecycle::DeliveryChange, subscription::Subscription},
    store::{Store, audit::Audit},
    subscriptions::{
        self,
        unused::{Unused, UnusedPart},
    },
};

/// What is left of a subscription without one part.
pub fn without(subscription: &Subscription, part: &UnusedPart) -> Option<Subscription> {
    let mut rest = subscription.clone();
    match part {
        UnusedPart::Whole => return None,
        UnusedPart::Binding(binding) => rest.bindings.remove(binding),
        UnusedPart::Delay(delay) => rest.delays.remove(delay),
    };
    Some(rest)
}

/// Bindings first, so that nothing more flows in.
pub fn parts_to_remove(before: &Subscription, after: Option<&Subscription>) -> Vec<Part> {
    let kept = after.map(topology::of).unwrap_or_default();
    // Someone else's queue is left working, with its bindings, when we stop using it.
    let is_foreign = |part: &Part| match part {
        Part::Queue { arguments, .. } => arguments.is_none(),
        Part::Binding { to: Destination::Queue(queue), .. } => {
            after.is_none() && before.is_declared_elsewhere() && *queue == before.queue
        }
        Part::Binding { .. } | Part::Exchange { .. } => false,
    };
    topology::of(before)
        .into_iter()
        .rev()
        .filter(|part| !kept.contains(part) && !is_foreign(part))
        .collect()
}

pub async fn messages_in(editor: &mut Editor, parts: &[Part]) -> anyhow::Result<u32> {
    let mut messages = 0;
    for part in parts {
        messages += editor.find(part).await?.unwrap_or_default().messages;
    }
    Ok(messages)
}

pub async fn remove(
    store: &Store,
    editor: &mut Editor,
    unused: &Unused,
    after: Option<Subscription>,
    parts: &[Part],
) -> anyhow::Result<()> {
    let name = &unused.of.name;
    let mut audit = Audit::new(&Source::file(), "prune", selector(unused));
    // The record changes first, and running gateways get time to see that, or they would put the
    // parts back.
    match &after {
        Some(after) => store.trim_subscription(after, &mut audit).await?,
        None => store.mark_pruned(name, &mut audit).await?,
    }
    tokio::time::sleep(subscriptions::CHECK_EVERY.mul_f32(1.5)).await;
    if let UnusedPart::Delay(delay) = unused.part
        && (messages_in(editor, parts).await? > 0
            || store.has_copies_for(&unused.of.wait_queue(delay)).await?)
    {
        let (delays, bindings) = ([delay].into(), Default::default());
        let undone =
            json!({"subscription": name, "changes": [format!("added the delay {delay:?}")]});
        let mut audit = Audit::new(&Source::file(), "change", undone);
        let with_delay = Subscription { delays, bindings, ..(*unused.of).clone() };
        store.record_subscription(&with_delay, Some(&mut audit)).await?;
        anyhow::bail!("a retry has just entered {unused}; run this again later");
    }
    for part in parts {
        editor.remove(part).await?;
    }
    if after.is_none() {
        store.change_open_deliveries(name, Some(DeliveryChange::Removed), Some(&mut audit)).await?;
        store.drop_copies_of(name).await?;
        store.remove_subscription(name).await?;
    }
    Ok(())
}

fn selector(Unused { of, part }: &Unused) -> serde_json::Value {
    match part {
        UnusedPart::Whole => json!({"subscription": of.name}),
        UnusedPart::Binding(binding) => {
            json!({"subscription": of.name, "exchange": binding.exchange, "topic": binding.topic})
        }
        UnusedPart::Delay(delay) => {
            json!({"subscription": of.name, "delay": humantime::format_duration(*delay).to_string()})
        }
    }
}
