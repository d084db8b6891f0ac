//! Decides which events of a batch are new, which are repeats and which misuse a key.

use std::collections::HashMap;

use chrono::Utc;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{Answer, Submission};
use crate::{
    model::{Accepted, Event, Fault, Invalid, MaybeNewer, Schedule, Status},
    store::events::{FirstUse, IdempotencyKey, NewMessage},
};

pub struct Plan<'a> {
    first_uses: HashMap<IdempotencyKey<'a>, FirstUse>,
    pub messages: Vec<NewMessage<'a>>,
    pub batch_keys: Vec<(IdempotencyKey<'a>, FirstUse)>,
}

pub fn keys(submissions: &[Submission]) -> Vec<IdempotencyKey<'_>> {
    let of_events = submissions
        .iter()
        .flat_map(|each| each.events.iter().filter_map(|event| event_key(each, event)));
    of_events.chain(submissions.iter().filter_map(batch_key)).collect()
}

fn event_key<'a>(submission: &'a Submission, event: &'a Event) -> Option<IdempotencyKey<'a>> {
    Some(IdempotencyKey {
        text: event.idempotency_key.as_ref()?,
        source: &submission.source,
        covers_batch: false,
    })
}

fn batch_key(submission: &Submission) -> Option<IdempotencyKey<'_>> {
    Some(IdempotencyKey {
        text: submission.batch_key.as_ref()?,
        source: &submission.source,
        covers_batch: true,
    })
}

impl<'a> Plan<'a> {
    pub fn new(first_uses: HashMap<IdempotencyKey<'a>, FirstUse>) -> Self {
        Self { first_uses, messages: Vec::new(), batch_keys: Vec::new() }
    }

    pub fn admit(&mut self, submission: &'a Submission) -> Answer {
        let Some(key) = batch_key(submission) else { return self.admit_events(submission) };
        let fingerprints = submission.events.iter().map(Event::fingerprint);
        let fingerprint = fingerprints.fold(Sha256::new(), Sha256::chain_update).finalize().into();
        match self.first_uses.get(&key) {
            Some(first) if first.fingerprint == fingerprint => Ok(repeat(first).collect()),
            Some(_) => Err(reused("Idempotency-Key", "a different batch")),
            None => {
                let accepted = self.admit_events(submission)?;
                self.first_uses.insert(key, first_use(fingerprint, &accepted));
                self.batch_keys.push((key, first_use(fingerprint, &accepted)));
                Ok(accepted)
            }
        }
    }

    /// Admits all of a submission's events, or leaves the plan as it was.
    fn admit_events(&mut self, submission: &'a Submission) -> Answer {
        let planned_before = self.messages.len();
        let admit = |(index, event)| {
            self.admit_event(submission, index, event).map_err(|invalid| invalid.at_index(index))
        };
        let answer: Answer = submission.events.iter().enumerate().map(admit).collect();
        if answer.is_err() {
            for key in self
                .messages
                .drain(planned_before..)
                .filter_map(|new| event_key(submission, new.event))
            {
                self.first_uses.remove(&key);
            }
        }
        answer
    }

    fn admit_event(
        &mut self,
        submission: &'a Submission,
        index: usize,
        event: &'a Event,
    ) -> Result<Accepted, Invalid> {
        let key = event_key(submission, event).map(|key| (key, event.fingerprint()));
        if let Some((key, fingerprint)) = key
            && let Some(first) = self.first_uses.get(&key)
        {
            let accepted =
                repeat(first).find(|_| first.fingerprint == fingerprint || key.source.is_webhook());
            return accepted.ok_or_else(|| {
                reused(
                    "idempotency_key",
                    "another exchange, routing key or payload (compared byte for byte)",
                )
            });
        }
        if let Some(violation) = submission.violations.get(&index) {
            return Err(violation.clone());
        }
        let status = match event.schedule {
            Schedule::Now => Status::Pending,
            Schedule::At(time) if time <= Utc::now() => Status::Pending,
            Schedule::At(_) | Schedule::After(_) => Status::Scheduled,
        };
        let accepted = Accepted {
            message_id: Uuid::now_v7(),
            status: MaybeNewer::Known(status),
            duplicate: false,
        };
        self.messages.push(NewMessage {
            id: accepted.message_id,
            source: &submission.source,
            event,
        });
        if let Some((key, fingerprint)) = key {
            self.first_uses.insert(key, first_use(fingerprint, std::slice::from_ref(&accepted)));
        }
        Ok(accepted)
    }
}

fn first_use(fingerprint: [u8; 32], accepted: &[Accepted]) -> FirstUse {
    let (message_ids, statuses) =
        accepted.iter().map(|each| (each.message_id, each.status.clone())).unzip();
    FirstUse { fingerprint, message_ids, statuses }
}

fn repeat(first: &FirstUse) -> impl Iterator<Item = Accepted> {
    let messages = first.message_ids.iter().zip(&first.statuses);
    messages.map(|(&message_id, status)| Accepted {
        message_id,
        status: status.clone(),
        duplicate: true,
    })
}

fn reused(field: &str, with: &str) -> Invalid {
    Invalid::new(Fault::KeyReused, format!("this key was already used with {with}")).in_field(field)
}
