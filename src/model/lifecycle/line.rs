//! Order per key. A line is one ordered subscription's unfinished deliveries with one ordering key.
//!
//! A delivery joins its line when the message first lists the subscription. Only the head of a line
//! has a copy in the broker. The machine sees one message, so the store finds whose turn it is.

use chrono::{DateTime, Utc};

use super::{Applied, Context, Facts, NewCopy, Outcome};
use crate::model::{Catalog, subscription::OnDead};

/// A keyed event's key, and its number among all keyed events.
#[derive(Debug, Clone, PartialEq)]
pub struct Ordering {
    pub key: String,
    pub number: i64,
}

/// Where a delivery stands in its line.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Turn {
    /// Lower places go first. Without one, the store gives it the last.
    Held { place: Option<i64> },
    /// The sequence is higher than that of any earlier head of the line.
    Head { sequence: i64 },
    /// The head is dead, and the line waits for a replay or a discard.
    Stopped { sequence: i64, at: DateTime<Utc> },
}

/// Says that nothing is ahead of a held delivery any more.
#[derive(Debug, Clone, PartialEq)]
pub struct TurnCame {
    pub subscription: String,
    pub sequence: i64,
}

impl Turn {
    pub fn sequence(self) -> Option<i64> {
        match self {
            Self::Held { .. } => None,
            Self::Head { sequence } | Self::Stopped { sequence, .. } => Some(sequence),
        }
    }

    /// The turn of a delivery that is open again, or still.
    pub(super) fn while_open(self) -> Self {
        self.sequence().map_or(self, |sequence| Self::Head { sequence })
    }

    /// The turn of a dead delivery, or `None` if it leaves the line.
    pub(super) fn while_dead(self, subscription: &str, context: Context) -> Option<Self> {
        let recorded = context.catalog.get(subscription);
        match self {
            _ if recorded.is_some_and(|each| each.on_dead == OnDead::Skip) => None,
            Self::Head { sequence } => Some(Self::Stopped { sequence, at: context.now }),
            Self::Stopped { .. } => Some(self),
            Self::Held { .. } => None,
        }
    }
}

impl Facts {
    pub fn turn(&self, subscription: &str) -> Option<Turn> {
        self.open.get(subscription)?.turn
    }

    pub fn is_held(&self, subscription: &str) -> bool {
        matches!(self.turn(subscription), Some(Turn::Held { .. }))
    }

    /// Whether a delivery to this subscription goes through a line.
    pub(super) fn needs_a_turn(&self, subscription: &str, catalog: &Catalog) -> bool {
        self.event.ordering.is_some() && catalog.get(subscription).is_some_and(|each| each.ordered)
    }

    /// Whether the delivery is held, or would be if it were opened now.
    pub(super) fn lacks_its_turn(&self, subscription: &str, catalog: &Catalog) -> bool {
        match self.open.contains_key(subscription) {
            true => self.is_held(subscription),
            false => self.needs_a_turn(subscription, catalog),
        }
    }

    /// The ordered subscriptions whose lines this message belongs in, by its topic.
    pub fn matching_lines<'a>(&self, catalog: &'a Catalog) -> impl Iterator<Item = &'a str> {
        let (event, subscriptions) = (&self.event, catalog.subscriptions.iter());
        subscriptions
            .filter(|each| each.ordered && event.ordering.is_some())
            .filter(|each| each.matches(&event.exchange, &event.routing_key))
            .map(|each| each.name.as_str())
    }

    /// The turn with which a delivery opens. One that has ended before joins at the end.
    pub(super) fn first_turn(&self, subscription: &str, catalog: &Catalog) -> Option<Turn> {
        let number = self.event.ordering.as_ref()?.number;
        let place = (!self.deliveries.contains_key(subscription)).then_some(number);
        self.needs_a_turn(subscription, catalog).then_some(Turn::Held { place })
    }

    pub(super) fn take_turn(&mut self, came: &TurnCame, context: Context) -> Outcome {
        let TurnCame { subscription: name, sequence } = came;
        let is_held = self.is_held(name);
        let (Some(subscription), Some(open), true) =
            (context.catalog.get(name), self.open.get_mut(name), is_held)
        else {
            return Outcome::Ignored;
        };
        let attempt = self.deliveries.get(name).map_or(0, |delivery| delivery.attempts) + 1;
        // A replay or a backfill under `per_second` opens its deliveries in the future.
        let after = (open.since - context.now).to_std().unwrap_or_default();
        let copy = NewCopy::to_queue(subscription, attempt, after);
        open.turn = Some(Turn::Head { sequence: *sequence });
        open.expect(&copy, true, context.now);
        Outcome::Applied(Applied { copies: vec![copy], ..Applied::default() })
    }
}
