//! Records the settings file's subscriptions in Postgres, where all instances read them.

use anyhow::{Context, bail};
use serde_json::json;

use super::unused;
use crate::{
    config::Config,
    model::{
        Catalog, Source,
        lifecycle::DeliveryChange,
        subscription::{OnDead, Subscription},
    },
    store::{Store, audit::Audit},
};

/// Adds and updates, but never removes. Logs each change, since it holds for every instance.
pub async fn record(config: &Config, store: &Store) -> anyhow::Result<()> {
    let before = store.current_catalog().await?;
    for wanted in &config.subscriptions {
        check_change(wanted, &before, store).await?;
    }
    for wanted in &config.subscriptions {
        let subscription = &wanted.name;
        let changes = before.get(subscription).map(|recorded| wanted.changes_to(recorded));
        if changes.as_ref().is_some_and(Vec::is_empty) {
            continue;
        }
        // The first subscriptions are the deployment's set-up, and no change to it.
        let added = (!before.subscriptions.is_empty()).then(|| vec!["added it".to_owned()]);
        let mut audit = changes.clone().or(added).map(|changes| {
            let selector = json!({"subscription": subscription, "changes": changes});
            Audit::new(&Source::file(), "change", selector)
        });
        store
            .record_subscription(wanted, audit.as_mut())
            .await
            .context("cannot record the subscriptions")?;
        match changes.map(|changes| changes.join("; ")) {
            Some(changes) => {
                tracing::warn!(subscription, changes, "changed a subscription for all instances");
            }
            None => tracing::info!(subscription, "added a subscription"),
        }
    }
    for wanted in &config.subscriptions {
        // Keys that stopped under "hold" go on now.
        let frees_keys = wanted.on_dead == OnDead::Skip
            && !store.blocked_keys(&wanted.name, "", 1).await?.is_empty();
        let needs_review = match before.get(&wanted.name) {
            Some(recorded) => recorded.is_leased() != wanted.is_leased(),
            // A prune that was cut short may have left lines in which nothing has the turn.
            None => wanted.ordered,
        };
        if frees_keys || needs_review {
            store
                .change_open_deliveries(&wanted.name, Some(DeliveryChange::Reviewed), None)
                .await?;
        }
    }
    store.record_rules(&config.rules).await?;
    store.record_retention(config.retention).await?;
    let catalog = store.current_catalog().await?;
    for unused in unused::find(&catalog, &config.subscriptions) {
        tracing::warn!(leftover = %unused, "still in use, but not in the settings; `ackgate prune` removes it");
    }
    Ok(())
}

/// Fails if a subscription cannot be given these settings now.
pub async fn check_change(
    wanted: &Subscription,
    recorded: &Catalog,
    store: &Store,
) -> anyhow::Result<()> {
    refuse_another_queue(wanted, recorded)?;
    refuse_change_of_order(wanted, recorded, store).await
}

/// Deliveries that are in the queue cannot be put in lines, nor the other way round.
async fn refuse_change_of_order(
    wanted: &Subscription,
    recorded: &Catalog,
    store: &Store,
) -> anyhow::Result<()> {
    let name = &wanted.name;
    if recorded.get(name).is_some_and(|before| before.ordered != wanted.ordered)
        && store.has_open_deliveries(name).await?
    {
        bail!(
            "subscriptions.{name}.ordered: cannot change while deliveries are open or keys are blocked; let them end, or discard them"
        );
    }
    Ok(())
}

/// The old queue would stay bound, and fill with messages that nobody reads.
fn refuse_another_queue(wanted: &Subscription, recorded: &Catalog) -> anyhow::Result<()> {
    let Subscription { name, queue, .. } = wanted;
    for other in &recorded.subscriptions {
        match (other.name == *name, other.queue == *queue) {
            (true, false) => bail!(
                "subscriptions.{name}.queue: it has the queue {:?}; a new queue needs a new subscription name",
                other.queue
            ),
            (false, true) => bail!(
                "subscriptions.{name}.queue: {queue:?} belongs to subscription {}, which is still recorded",
                other.name
            ),
            _ => {}
        }
    }
    Ok(())
}
