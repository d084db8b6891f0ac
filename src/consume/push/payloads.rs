//! Keeps one copy of a large payload, however many subscriptions are pushing it.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;
use uuid::Uuid;

use crate::{consume::leased::Leased, model::limits::KIB, runtime::budget::Share};

const SHARED_FROM_BYTES: usize = 16 * KIB;

#[derive(Default)]
pub struct Payloads(Mutex<HashMap<Uuid, Weak<Payload>>>);

struct Payload {
    bytes: Bytes,
    /// It counts against the subscription that had the payload first.
    _memory: Share,
}

struct Handle(Arc<Payload>);

impl AsRef<[u8]> for Handle {
    fn as_ref(&self) -> &[u8] {
        &self.0.bytes
    }
}

impl Payloads {
    /// Swaps the message's payload for the copy that is in memory already, or makes it that copy.
    pub fn share(&self, Leased { message_id, event, memory, .. }: &mut Leased) {
        if event.payload.len() < SHARED_FROM_BYTES {
            return;
        }
        let bytes = std::mem::take(&mut event.payload);
        let own = Arc::new(Payload { _memory: memory.split_off(bytes.len()), bytes });
        let mut in_use = self.0.lock();
        if in_use.len() == in_use.capacity() {
            in_use.retain(|_, payload| payload.strong_count() > 0);
        }
        let shared = in_use.get(message_id).and_then(Weak::upgrade).unwrap_or(own);
        in_use.insert(*message_id, Arc::downgrade(&shared));
        event.payload = Bytes::from_owner(Handle(shared));
    }
}
