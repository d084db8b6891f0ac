//! Makes the broker's topology match the subscriptions in Postgres, and notices what has vanished.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Bindings, keeper::Error, topology::QueueState};
use crate::{
    broker::{
        self, Session,
        topology::{self, Editor, Found, Part},
    },
    model::subscription::{Binding, Mode, Subscription},
    store::{Store, refills::Sighting},
};

/// A binding cannot be looked for, only made again.
const REDECLARE_EVERY: Duration = Duration::from_secs(60);

/// The last time that a subscription was declared on this connection.
struct Declaration {
    subscription: Arc<Subscription>,
    at: Instant,
    problem: Option<String>,
    /// Every queue and exchange exists.
    is_whole: bool,
    /// The topics that are bound.
    bindings: BTreeSet<Binding>,
}

/// Lives as long as one connection, so everything is declared on each connect.
pub struct Reconciler {
    editor: Editor,
    store: Store,
    exchange: Part,
    declared: BTreeMap<String, Declaration>,
}

impl Reconciler {
    pub fn new(session: &Session, store: Store, exchange: &str) -> Self {
        Self {
            editor: Editor::new(session.topology.clone()),
            store,
            exchange: topology::events_exchange(exchange),
            declared: BTreeMap::new(),
        }
    }

    pub async fn pass(&mut self) -> Result<(Bindings, BTreeMap<String, QueueState>), Error> {
        let catalog = self.store.current_catalog().await?;
        let sightings = self.store.sightings().await?;
        // Every loss is written down before anything is mended, since mending hides it.
        let mut surveys = Vec::new();
        for subscription in &catalog.subscriptions {
            if let Some(sighting) = sightings.iter().find(|each| each.name == subscription.name)
                && let Some(survey) = self.survey(subscription, sighting).await?
            {
                surveys.push((subscription, sighting, survey));
            }
        }
        if self.editor.find(&self.exchange).await?.is_none() {
            self.editor.declare(&self.exchange).await?;
        }
        for part in topology::receipts() {
            self.editor.declare(&part).await?;
        }
        let mut queues = BTreeMap::new();
        for (subscription, sighting, survey) in surveys {
            let problem = match survey.unreachable {
                Some(reason) => Some(reason),
                None => self.mend(subscription, sighting, &survey).await?,
            };
            queues.insert(subscription.name.clone(), QueueState { found: survey.queue, problem });
        }
        self.declared.retain(|name, _| queues.contains_key(name));
        Ok((Bindings::new(&catalog, |name| Some(&self.declared.get(name)?.bindings)), queues))
    }

    /// `None` if the subscription is being pruned.
    async fn survey(
        &mut self,
        subscription: &Subscription,
        recorded: &Sighting,
    ) -> Result<Option<Survey>, Error> {
        let mut survey = Survey { is_lost: recorded.is_lost, ..Survey::default() };
        let mut vanished = Vec::new();
        let mut parts = topology::of(subscription);
        parts.retain(|part| !matches!(part, Part::Binding { .. }));
        if subscription
            .bindings
            .iter()
            .any(|binding| topology::events_exchange(&binding.exchange) == self.exchange)
        {
            parts.push(self.exchange.clone());
        }
        if matches!(subscription.mode, Mode::Amqp { receipts: true, .. }) {
            parts.push(topology::receipts().remove(0));
        }
        for part in parts {
            let found = match self.editor.find(&part).await {
                // Whether it is there cannot be told. Declaring it will say why not.
                Err(broker::Error::Refused(_)) => {
                    survey.lacks_a_part = true;
                    continue;
                }
                Err(broker::Error::Unreachable(reason)) => {
                    survey.unreachable = Some(reason);
                    continue;
                }
                found => found?,
            };
            if matches!(&part, Part::Queue { name, .. } if *name == subscription.queue) {
                survey.queue = found;
            }
            survey.lacks_a_part |= found.is_none();
            // Nothing waits on the copies in the dead-letter queue, so its loss calls for no refill.
            if matches!(&part, Part::Queue { name, .. } if *name == subscription.dead_queue()) {
                continue;
            }
            if found.is_none() && recorded.seen.contains(&part.to_string()) {
                vanished.push(part.to_string());
            }
            survey.parts.push(part.to_string());
        }
        if !vanished.is_empty() {
            if !self.store.mark_lost(&subscription.name, &vanished).await? {
                return Ok(None);
            }
            if !recorded.is_lost {
                let vanished = vanished.join(", ");
                tracing::warn!(
                    subscription = subscription.name,
                    vanished,
                    "gone from the broker; declaring again and refilling"
                );
            }
            survey.is_lost = true;
        }
        Ok(Some(survey))
    }

    /// Declares the subscription if anything calls for it, and says what stands in the way.
    async fn mend(
        &mut self,
        subscription: &Arc<Subscription>,
        sighting: &Sighting,
        survey: &Survey,
    ) -> Result<Option<String>, Error> {
        let name = &subscription.name;
        let is_current = self.declared.get(name).is_some_and(|before| {
            before.subscription == *subscription
                && before.bindings == subscription.bindings
                && before.at.elapsed() < REDECLARE_EVERY
        });
        if !is_current || survey.lacks_a_part || survey.is_lost {
            let now = self.declare(subscription).await?;
            let before = self.declared.get(name).and_then(|before| before.problem.as_ref());
            if let Some(error) = now.problem.as_ref().filter(|problem| Some(*problem) != before) {
                tracing::error!(
                    subscription = name,
                    error,
                    "the broker does not match the settings"
                );
            }
            self.declared.insert(name.clone(), now);
        }
        let declaration = &self.declared[name];
        if declaration.is_whole {
            if survey.is_lost {
                self.store.begin_refill(name).await?;
            }
            self.store.mark_seen(name, &survey.parts, sighting.read_at).await?;
        }
        Ok(declaration.problem.clone())
    }

    /// What the broker refuses is one subscription's problem, and holds up no other.
    async fn declare(&mut self, subscription: &Arc<Subscription>) -> Result<Declaration, Error> {
        let mut declaration = Declaration {
            subscription: subscription.clone(),
            at: Instant::now(),
            problem: None,
            is_whole: true,
            bindings: subscription.bindings.clone(),
        };
        for part in topology::of(subscription) {
            let reason = match self.editor.declare(&part).await {
                Ok(_) => continue,
                Err(broker::Error::Refused(reason) | broker::Error::NotFound(reason)) => reason,
                Err(error) => return Err(error.into()),
            };
            declaration.problem.get_or_insert(reason);
            match part {
                Part::Binding { exchange, topic, .. } => {
                    declaration.bindings.remove(&Binding { exchange, topic });
                }
                // A queue with other arguments holds messages, so it is used as it is.
                _ => declaration.is_whole &= matches!(self.editor.find(&part).await, Ok(Some(_))),
            }
        }
        Ok(declaration)
    }
}

#[derive(Default)]
struct Survey {
    /// The names of the parts whose loss would lose messages.
    parts: Vec<String>,
    queue: Option<Found>,
    /// Why a queue could not be looked at. Nothing is mended until it can.
    unreachable: Option<String>,
    lacks_a_part: bool,
    is_lost: bool,
}
