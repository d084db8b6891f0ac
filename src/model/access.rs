//! API keys, and what each may do.

use std::{collections::HashMap, sync::Arc};

use sha2::{Digest, Sha256};

use super::{Message, RateLimit, Reader, Source, topic};

/// By the SHA-256 of the key. A key is 256 random bits, so a slow hash would add nothing, and the
/// time that a look-up takes says nothing of use about it.
pub type Keys = HashMap<[u8; 32], Arc<Rights>>;

pub fn digest(key: &str) -> [u8; 32] {
    Sha256::digest(key).into()
}

/// What holds while the settings have no keys: whoever can connect may do anything.
pub struct OpenAccess {
    pub rights: Arc<Rights>,
    pub is_local_only: bool,
}

impl OpenAccess {
    pub fn new(allows_anonymous: bool) -> Self {
        let rights = Rights {
            source: Source::anonymous(),
            publish: vec!["#".to_owned()],
            subscriptions: None,
            is_operator: true,
            is_monitor: true,
            rate_limit: None,
        };
        Self { rights: Arc::new(rights), is_local_only: !allows_anonymous }
    }
}

pub struct Rights {
    pub source: Source,
    pub publish: Vec<String>,
    /// `None` for all of them.
    pub subscriptions: Option<Vec<String>>,
    pub is_operator: bool,
    pub is_monitor: bool,
    pub rate_limit: Option<RateLimit>,
}

impl Rights {
    pub fn may_publish(&self, routing_key: &str) -> bool {
        self.publish.iter().any(|pattern| topic::matches(pattern, routing_key))
    }

    pub fn may_consume(&self, subscription: &str) -> bool {
        self.subscriptions
            .as_ref()
            .is_none_or(|names| names.iter().any(|name| name == subscription))
    }

    pub fn may_cancel(&self, message: &Message) -> bool {
        self.is_operator || message.source == self.source.as_str()
    }

    pub fn may_read(&self, message: &Message) -> bool {
        self.may_cancel(message)
            || message.deliveries.iter().any(|each| self.may_consume(&each.subscription))
    }

    /// Takes out the errors and results of other subscriptions, which may quote their own data. The
    /// sender and operators see them all.
    pub fn hide_others_answers(&self, message: &mut Message) {
        if !self.may_cancel(message) {
            let deliveries = message.deliveries.iter_mut();
            for delivery in deliveries.filter(|each| !self.may_consume(&each.subscription)) {
                (delivery.failures, delivery.result) = Default::default();
            }
        }
    }

    /// `may_read` as a condition for a search, unless it holds for every message.
    pub fn reader(&self) -> Option<Reader> {
        let subscriptions = self.subscriptions.clone().filter(|_| !self.is_operator)?;
        Some(Reader { source: self.source.clone(), subscriptions })
    }
}
