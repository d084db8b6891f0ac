//! The exchanges, queues and bindings that the gateway needs, and how to look for and make them.
//!
//! ```text
//! events --topics--> QUEUE --rejected--> ackgate.rejected.NAME --> the gateway
//!                      ^
//!            ackgate.work.NAME <--expired-- ackgate.wait.DELAY.NAME <-- the relay
//! ```
//! Our own exchanges are fanouts, so that a message keeps its routing key all the way round.

use lapin::{
    Channel, ExchangeKind,
    options::{ExchangeDeclareOptions, QueueDeclareOptions},
    types::{AMQPValue, FieldTable},
};

use super::{Address, Connection, Error, Result, in_time, short};
use crate::model::subscription::{Mode, QueueType, RECEIPTS, Subscription};

/// RabbitMQ 4 drops a message after 20 deliveries unless told otherwise, and 3 takes -1 to mean
/// "at once". A huge limit is the only way to say "never" to both.
const NO_DELIVERY_LIMIT: i64 = i32::MAX as i64;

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

fn set_text(arguments: &mut FieldTable, name: &'static str, value: &str) {
    arguments.insert(name.into(), AMQPValue::LongString(value.into()));
}

/// What was found of a part. Both counts are zero for an exchange.
#[derive(Debug, Clone, Copy, Default)]
pub struct Found {
    pub messages: u32,
    pub consumers: u32,
}

/// Changes and inspects the topology. Each look for a missing name costs a channel, and enough of
/// those cost the connection, so it replaces both as needed.
pub struct Editor {
    address: Address,
    connection: Connection,
    channel: Option<Channel>,
}

impl Editor {
    pub async fn open(address: &Address) -> Result<Self> {
        let connection = Connection::open(address, "ackgate topology").await?;
        Ok(Self { address: address.clone(), connection, channel: None })
    }

    pub async fn close(&self) {
        self.connection.close().await;
    }

    async fn channel(&mut self) -> Result<Channel> {
        match &self.channel {
            Some(channel) if channel.status().connected() => Ok(channel.clone()),
            _ => self.new_channel().await,
        }
    }

    async fn new_channel(&mut self) -> Result<Channel> {
        let channel = match self.connection.channel().await {
            Err(Error::Connection(_)) => {
                self.close().await;
                *self = Self::open(&self.address).await?;
                self.connection.channel().await?
            }
            opened => opened?,
        };
        Ok(self.channel.insert(channel).clone())
    }

    /// Looks for a part without making it. AMQP cannot look for a binding, so one counts as found.
    pub async fn find(&mut self, part: &Part) -> Result<Option<Found>> {
        if let Part::Binding { .. } = part {
            return Ok(Some(Found::default()));
        }
        match self.request(part, true).await {
            Err(Error::NotFound(_)) => Ok(None),
            // The broker waits a minute for a queue's node, and holds the channel meanwhile. If it
            // opens another, the connection is not at fault.
            Err(Error::Timeout) if matches!(part, Part::Queue { .. }) => {
                self.new_channel().await?;
                Err(Error::Unreachable(format!("{part} does not answer; its node may be down")))
            }
            found => found.map(Some),
        }
    }

    /// Makes a part if it is absent. One that exists with other arguments is refused, and the
    /// broker's reason names it and the argument.
    pub async fn declare(&mut self, part: &Part) -> Result<Found> {
        self.request(part, matches!(part, Part::Queue { arguments: None, .. })).await
    }

    /// AMQP has no way to ask a queue's type, but a refusal to declare it as a quorum queue names
    /// the first argument that differs. If that is another one, the type stays unknown.
    pub async fn may_be_classic(&mut self, existing_queue: &str) -> Result<bool> {
        let mut arguments = FieldTable::default();
        set_text(&mut arguments, "x-queue-type", "quorum");
        match self
            .declare(&Part::Queue { name: existing_queue.to_owned(), arguments: Some(arguments) })
            .await
        {
            Err(Error::Refused(_)) => Ok(true),
            declared => declared.map(|_| false),
        }
    }

    /// Removes a part, with any messages in it. One that is absent is no error.
    pub async fn remove(&mut self, part: &Part) -> Result<()> {
        let channel = self.channel().await?;
        match part {
            Part::Exchange { name, .. } => {
                in_time(channel.exchange_delete(short(name)?, Default::default())).await
            }
            Part::Queue { name, .. } => {
                in_time(channel.queue_delete(short(name)?, Default::default())).await.map(drop)
            }
            Part::Binding { exchange, topic, queue } => {
                in_time(channel.queue_unbind(
                    short(queue)?,
                    short(exchange)?,
                    short(topic)?,
                    Default::default(),
                ))
                .await
            }
        }
    }

    async fn request(&mut self, part: &Part, passive: bool) -> Result<Found> {
        let channel = self.channel().await?;
        let none = FieldTable::default();
        match part {
            Part::Exchange { name, kind } => {
                let options =
                    ExchangeDeclareOptions { passive, durable: true, ..Default::default() };
                in_time(channel.exchange_declare(short(name)?, kind.clone(), options, none))
                    .await?;
            }
            Part::Queue { name, arguments } => {
                let options = QueueDeclareOptions { passive, durable: true, ..Default::default() };
                let arguments = arguments.clone().unwrap_or(none);
                let queue =
                    in_time(channel.queue_declare(short(name)?, options, arguments)).await?;
                return Ok(Found {
                    messages: queue.message_count(),
                    consumers: queue.consumer_count(),
                });
            }
            Part::Binding { exchange, topic, queue } => {
                let queue = short(queue)?;
                let exchange = short(exchange)?;
                let topic = short(topic)?;
                in_time(channel.queue_bind(queue, exchange, topic, Default::default(), none))
                    .await?;
            }
        }
        Ok(Found::default())
    }
}
