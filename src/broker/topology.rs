//! The exchanges, queues and bindings that the gateway needs.
//!
//! ```text
//! events --topics--> QUEUE --rejected--> ackgate.rejected.NAME --> the gateway
//!                      ^
//!            ackgate.work.NAME <--expired-- ackgate.wait.DELAY.NAME <-- the relay
//! ```
//! Our own exchanges are fanouts, so that a message keeps its routing key all the way round.

use lapin::{
    ExchangeKind,
    types::{AMQPValue, FieldTable},
};

use crate::model::subscription::{Mode, QueueType, RECEIPTS, Subscription};

/// RabbitMQ 4 drops a message after 20 deliveries unless told otherwise, and 3 takes -1 to mean
/// "at once". A huge limit is the only way to say "never" to both.
const NO_DELIVERY_LIMIT: i64 = i32::MAX as i64;

/// The exchange that says which deployment a vhost belongs to. Nothing is published to it.
pub const CLAIM: &str = "ackgate.deployment";

#[derive(Debug, Clone, PartialEq)]
pub enum Part {
    Exchange {
        name: String,
        kind: ExchangeKind,
    },
    /// Without arguments, it is someone else's and is only looked for.
    Queue {
        name: String,
        arguments: Option<FieldTable>,
    },
    Binding {
        exchange: String,
        topic: String,
        queue: String,
    },
}

/// The first release records the parts that it has seen in these words, so they must not change.
impl std::fmt::Display for Part {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Exchange { name, .. } => write!(f, "exchange {name}"),
            Self::Queue { name, .. } => write!(f, "queue {name}"),
            Self::Binding { exchange, topic, queue } => {
                write!(f, "binding {topic:?} from {exchange} to {queue}")
            }
        }
    }
}

pub fn events_exchange(name: &str) -> Part {
    Part::Exchange { name: name.to_owned(), kind: ExchangeKind::Topic }
}

pub fn receipts() -> Vec<Part> {
    behind_fanout(RECEIPTS, RECEIPTS, Some(quorum(NO_DELIVERY_LIMIT))).into()
}

/// A subscription's parts, each after those it leads to.
pub fn of(subscription: &Subscription) -> Vec<Part> {
    let work = subscription.work_exchange();
    let rejected = subscription.rejected_queue();
    let mut parts = Vec::from(behind_fanout(&rejected, &rejected, Some(quorum(NO_DELIVERY_LIMIT))));
    parts.extend(behind_fanout(&work, &subscription.queue, work_arguments(subscription)));
    for &delay in &subscription.delays {
        // Messages expire only at the head of a queue, hence one queue for each delay.
        let mut arguments = dead_letter_safely(quorum(NO_DELIVERY_LIMIT), &work);
        arguments.insert("x-message-ttl".into(), AMQPValue::LongLongInt(delay.as_millis() as i64));
        let wait = subscription.wait_queue(delay);
        parts.extend(behind_fanout(&wait, &wait, Some(arguments)));
    }
    if subscription.dead_letter_queue {
        let exchange = subscription.dead_exchange();
        let queue = subscription.dead_queue();
        parts.extend(behind_fanout(&exchange, &queue, Some(quorum(NO_DELIVERY_LIMIT))));
    }
    parts.extend(topics(subscription).filter(|_| !subscription.ordered));
    parts
}

/// The bindings for a subscription's topics. An ordered subscription's queue must have none.
pub fn topics(subscription: &Subscription) -> impl Iterator<Item = Part> {
    subscription.bindings.iter().map(|binding| Part::Binding {
        exchange: binding.exchange.clone(),
        topic: binding.topic.clone(),
        queue: subscription.queue.clone(),
    })
}

fn behind_fanout(exchange: &str, queue: &str, arguments: Option<FieldTable>) -> [Part; 3] {
    [
        Part::Queue { name: queue.to_owned(), arguments },
        Part::Exchange { name: exchange.to_owned(), kind: ExchangeKind::Fanout },
        Part::Binding {
            exchange: exchange.to_owned(),
            topic: String::new(),
            queue: queue.to_owned(),
        },
    ]
}

fn work_arguments(subscription: &Subscription) -> Option<FieldTable> {
    let rejected = subscription.rejected_queue();
    Some(match (subscription.queue_type?, subscription.mode) {
        (QueueType::Quorum, Mode::Amqp { delivery_limit, .. }) => {
            dead_letter_safely(quorum(delivery_limit.into()), &rejected)
        }
        (QueueType::Quorum, _) => dead_letter_safely(quorum(NO_DELIVERY_LIMIT), &rejected),
        (QueueType::Classic { max_priority }, _) => {
            let mut arguments = FieldTable::default();
            set_text(&mut arguments, "x-queue-type", "classic");
            set_text(&mut arguments, "x-dead-letter-exchange", &rejected);
            set_text(&mut arguments, "x-overflow", "reject-publish");
            if let Some(max) = max_priority {
                arguments.insert("x-max-priority".into(), AMQPValue::LongLongInt(max.into()));
            }
            arguments
        }
    })
}

fn quorum(delivery_limit: i64) -> FieldTable {
    let mut arguments = FieldTable::default();
    set_text(&mut arguments, "x-queue-type", "quorum");
    arguments.insert("x-delivery-limit".into(), AMQPValue::LongLongInt(delivery_limit));
    // Without this, a length limit drops the oldest message, and dead-lettering silently becomes
    // at-most-once.
    set_text(&mut arguments, "x-overflow", "reject-publish");
    arguments
}

fn dead_letter_safely(mut arguments: FieldTable, exchange: &str) -> FieldTable {
    set_text(&mut arguments, "x-dead-letter-exchange", exchange);
    set_text(&mut arguments, "x-dead-letter-strategy", "at-least-once");
    arguments
}

pub(super) fn set_text(arguments: &mut FieldTable, name: &'static str, value: &str) {
    arguments.insert(name.into(), AMQPValue::LongString(value.into()));
}
