//! Writes an operator's call down, in the audit log and in the gateway's own.

use serde_json::{Map, Value};

use crate::{
    model::{Filter, Source, limits},
    store::{self, Store},
};

const HIDDEN: &str = "(hidden)";

pub struct Audit<'a> {
    store: &'a Store,
    by: &'a Source,
    action: &'static str,
    /// With `HIDDEN` for each value that could quote a message, since a log cannot be erased.
    selector: Map<String, Value>,
    quoted_parts: Map<String, Value>,
    entry: Option<i64>,
    matched: u64,
}

impl<'a> Audit<'a> {
    pub fn new(store: &'a Store, by: &'a Source, action: &'static str, selector: Value) -> Self {
        let mut selector: Map<_, _> = serde_json::from_value(selector).unwrap_or_default();
        selector.retain(|_, value| !value.is_null());
        let hide = |name: &str| {
            Some((name.to_owned(), std::mem::replace(selector.get_mut(name)?, HIDDEN.into())))
        };
        let quoted_parts = Filter::QUOTING.into_iter().filter_map(hide).collect();
        Self { store, by, action, selector, quoted_parts, entry: None, matched: 0 }
    }

    /// For an erasure, whose own selector names what must be forgotten.
    pub async fn forget_quotes(&mut self) -> store::Result<()> {
        self.quoted_parts.clear();
        self.store.forget_quotes_in_audit().await
    }

    /// Comes before the first change, so that no crash can leave a change without its entry.
    pub async fn begin(&mut self) -> store::Result<i64> {
        let Self { store, by, action, selector, quoted_parts, .. } = &*self;
        let id = match self.entry {
            Some(id) => id,
            None => store.add_audit_entry(by.as_str(), action, selector, quoted_parts).await?,
        };
        Ok(*self.entry.insert(id))
    }

    pub async fn count(&mut self, matched: u64) -> store::Result<()> {
        self.matched += matched;
        match (self.begin().await?, matched) {
            (_, 0) => Ok(()),
            (id, _) => self.store.add_to_audit_entry(id, matched).await,
        }
    }
}

/// Logs a call that was cut off too.
impl Drop for Audit<'_> {
    fn drop(&mut self) {
        if self.entry.is_some() {
            let selector = Value::from(std::mem::take(&mut self.selector));
            tracing::info!(
                action = self.action,
                matched = self.matched,
                subscription = selector["subscription"].as_str(),
                by = self.by.as_str(),
                selector = limits::shortened(&selector.to_string(), limits::ERROR_BYTES),
                "an operator's call has ended"
            );
        }
    }
}
