//! Publishing with confirms, so that what became of each message is known, or known to be unknown.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use lapin::{
    Channel, Confirmation,
    options::{BasicPublishOptions, ConfirmSelectOptions},
};
use tokio::time::{Instant, sleep};
use uuid::Uuid;

use super::{Connection, Error, Result, in_time, properties, short};
use crate::model::{Outgoing, lifecycle::SetbackCause};

/// Well inside the relay's claim, so that a slow broker does not cause two instances to send.
const CONFIRM_DEADLINE: Duration = Duration::from_secs(10);
/// The broker spends more on each message when many are unconfirmed, while Postgres spends less on each
/// when a claim is large. So a claim is published in groups of this size.
pub const MOST_IN_FLIGHT: usize = 128;

/// What the broker said of one message.
#[derive(Debug, Clone, PartialEq)]
pub enum Reply {
    Confirmed,
    /// No queue is bound for it.
    Returned,
    /// A queue would not take it, though others may have.
    Nacked,
    NoExchange(String),
    /// The broker turns down this very message.
    Refused(String),
    /// No reply came, for this reason. The message may or may not be in its queues.
    Missing(String),
    /// The same, over a connection that seemed to be well.
    Overdue,
    /// The relay has not sent the message, because its route was lately full or silent, or is not declared yet.
    HeldBack(SetbackCause),
}

#[derive(Debug, Clone)]
pub struct Answer {
    pub reply: Reply,
    /// It was also in a batch that broke off, so a copy may be queued whatever the reply says.
    pub maybe_sent_before: bool,
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self { reply, maybe_sent_before: false }
    }
}

/// One channel, with one batch in flight at a time.
#[derive(Default)]
pub struct Publisher {
    channel: Option<(Arc<Connection>, Channel)>,
    spares_the_connection: bool,
}

impl Publisher {
    /// Many unconfirmed messages make the broker stop reading a connection, so a timeout usually
    /// gives it up. A lone probe cannot block the connection, so this publisher keeps it.
    pub fn for_probes() -> Self {
        Self { channel: None, spares_the_connection: true }
    }

    /// Publishes the copies and gives their replies, in the same order.
    pub async fn publish(
        &mut self,
        connection: &Arc<Connection>,
        copies: &[Outgoing],
    ) -> Vec<Answer> {
        let deadline = Instant::now() + CONFIRM_DEADLINE;
        let untried = Reply::Missing("the broker was too slow to reach it".to_owned());
        let mut answers = vec![Answer::from(untried); copies.len()];
        // One exchange at a time, so that a missing one casts no doubt on the others' messages.
        let mut order: Vec<usize> = (0..copies.len()).collect();
        order.sort_by_key(|&index| &copies[index].exchange);
        let by_exchange = order.chunk_by(|&a, &b| copies[a].exchange == copies[b].exchange);
        let groups: Vec<_> = by_exchange.flat_map(|same| same.chunks(MOST_IN_FLIGHT)).collect();
        for group in groups {
            if Instant::now() > deadline {
                break;
            }
            let batch: Vec<&Outgoing> = group.iter().map(|&index| &copies[index]).collect();
            match self.send(connection, &batch).await {
                Ok(replies) => {
                    group
                        .iter()
                        .zip(replies)
                        .for_each(|(&index, reply)| answers[index].reply = reply);
                }
                // A channel error fails all that is in flight. Sending them apart finds the culprit.
                Err(Error::Refused(_)) if group.len() > 1 => {
                    for &index in group.iter().take_while(|_| Instant::now() < deadline) {
                        let alone = self.send(connection, &[&copies[index]]).await;
                        let reply = alone.map_or_else(Reply::from, |mut replies| replies.remove(0));
                        answers[index] = Answer { reply, maybe_sent_before: true };
                    }
                }
                Err(error) => {
                    let failed = Answer { reply: error.into(), maybe_sent_before: group.len() > 1 };
                    group.iter().for_each(|&index| answers[index] = failed.clone());
                }
            }
        }
        answers
    }

    async fn send(
        &mut self,
        connection: &Arc<Connection>,
        batch: &[&Outgoing],
    ) -> Result<Vec<Reply>> {
        // Taken, so that a channel whose batch did not finish is never used again.
        let channel = match self.channel.take() {
            Some((its, channel))
                if Arc::ptr_eq(&its, connection) && channel.status().connected() =>
            {
                channel
            }
            _ => open_channel(connection)
                .await
                .map_err(|error| Error::Connection(error.to_string()))?,
        };
        let confirms = tokio::select! {
            biased;
            confirms = confirm_all(&channel, batch) => confirms?,
            error = connection.lost() => return Err(error),
            () = overdue(connection) => {
                if !self.spares_the_connection {
                    connection.give_up(&Error::Timeout);
                }
                return Err(Error::Timeout);
            }
        };
        self.channel = Some((connection.clone(), channel));
        Ok(replies(batch, confirms))
    }
}

async fn open_channel(connection: &Connection) -> Result<Channel> {
    let channel = connection.channel().await?;
    in_time(channel.confirm_select(ConfirmSelectOptions::default())).await?;
    Ok(channel)
}

/// An alarm holds confirms back for as long as it lasts; a new connection would not help.
async fn overdue(connection: &Connection) {
    let mut quiet = Duration::ZERO;
    while quiet < CONFIRM_DEADLINE {
        let step = Duration::from_secs(1);
        sleep(step).await;
        quiet = if connection.alarm().is_some() { Duration::ZERO } else { quiet + step };
    }
}

impl From<Error> for Reply {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound(reason) => Self::NoExchange(reason),
            Error::Refused(reason) => Self::Refused(reason),
            Error::Timeout => Self::Overdue,
            _ => Self::Missing(error.to_string()),
        }
    }
}

/// All the confirms or none: after an error, a return may be missing from those that came.
async fn confirm_all(channel: &Channel, batch: &[&Outgoing]) -> Result<Vec<Confirmation>> {
    let writes = batch.iter().map(|copy| async move {
        let options = BasicPublishOptions { mandatory: !copy.needs_no_queue, immediate: false };
        let exchange = short(&copy.exchange)?;
        let routing_key = short(&copy.event.routing_key)?;
        let write = channel.basic_publish(
            exchange,
            routing_key,
            options,
            &copy.event.payload,
            properties::of(copy)?,
        );
        write.await.map_err(|error| match error.kind() {
            // An earlier message of this batch has closed the channel.
            lapin::ErrorKind::InvalidChannelState(..) if batch.len() > 1 => {
                Error::Refused(error.to_string())
            }
            _ => error.into(),
        })
    });
    let mut confirms = Vec::with_capacity(batch.len());
    for confirm in try_join_all(writes).await? {
        confirms.push(confirm.await?);
    }
    Ok(confirms)
}

/// lapin hangs a return on whichever confirm comes next, which is often another message's. So
/// the returns are pooled, and matched by the id that each carries.
fn replies(batch: &[&Outgoing], confirms: Vec<Confirmation>) -> Vec<Reply> {
    let acked: Vec<bool> = confirms.iter().map(Confirmation::is_ack).collect();
    let returned: HashSet<Uuid> = confirms
        .into_iter()
        .filter_map(|confirm| {
            confirm.take_message()?.properties.message_id().as_ref()?.as_str().parse().ok()
        })
        .collect();
    let reply = |(copy, is_acked): (&&Outgoing, bool)| match is_acked {
        _ if returned.contains(&copy.message_id) => Reply::Returned,
        true => Reply::Confirmed,
        false => Reply::Nacked,
    };
    batch.iter().zip(acked).map(reply).collect()
}
