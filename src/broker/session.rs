//! The connections to one node, which are given up together.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::join_all;
use tokio::sync::Mutex;

use super::{Address, Connection, Error, Result};

pub struct Session {
    address: Address,
    /// For nothing else, because one that an alarm has blocked cannot even send acks.
    pub publishing: Arc<Connection>,
    readers: parking_lot::Mutex<HashMap<String, Slot>>,
}

type Slot = Arc<Mutex<Option<Arc<Connection>>>>;

impl Session {
    pub async fn open(address: &Address) -> Result<Self> {
        Ok(Self {
            address: address.clone(),
            publishing: Arc::new(Connection::open(address, "ackgate publishing").await?),
            readers: Default::default(),
        })
    }

    /// Waits until the session is of no more use, and says why.
    pub async fn lost(&self) -> Error {
        self.publishing.lost().await
    }

    /// Each subscription reads on a connection of its own, so that its large messages hold up no
    /// other's.
    pub async fn reader(&self, name: &str) -> Result<Arc<Connection>> {
        let slot = self.readers.lock().entry(name.to_owned()).or_default().clone();
        let mut slot = slot.lock().await;
        if let Some(lost) = slot.take_if(|connection| !connection.is_open()) {
            let error = lost.lost().await;
            tracing::warn!(reader = name, %error, "a connection for consuming was lost");
        }
        Ok(match &*slot {
            Some(connection) => connection.clone(),
            None => slot
                .insert(Connection::open(&self.address, &format!("ackgate {name}")).await?.into())
                .clone(),
        })
    }

    pub async fn close(&self) {
        let readers: Vec<_> =
            self.readers.lock().values().filter_map(|slot| slot.try_lock().ok()?.take()).collect();
        let all = readers.iter().map(Arc::as_ref).chain([&*self.publishing]);
        join_all(all.map(Connection::close)).await;
    }
}
