//! `[subscriptions.NAME]`

use std::{collections::BTreeMap, time::Duration};

use humantime_serde::Serde;
use serde::Deserialize;
use url::Url;

use super::{
    Endpoint, Inputs, Mistake, OneOrMore, check_patterns, check_section_name, endpoint, require,
};
use crate::model::{
    EventRules, check_name, lenient, limits,
    signature::Secret,
    subscription::{self, Binding, Mode, OnDead, QueueType, Subscription},
};

const DEFAULT_RETRY: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(10), Duration::from_secs(60)];
const MAX_RETRIES: usize = 100;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Section {
    #[serde(default)]
    topics: Vec<String>,
    #[serde(default, deserialize_with = "lenient::word")]
    mode: ModeName,
    retry: Option<Vec<Serde<Duration>>>,
    outage_limit: Option<Serde<Duration>>,
    exchange: Option<String>,
    queue: Option<String>,
    declare: Option<bool>,
    #[serde(default, deserialize_with = "lenient::optional_word")]
    queue_type: Option<QueueTypeName>,
    max_priority: Option<u8>,
    #[serde(default)]
    dead_letter_queue: bool,
    #[serde(default)]
    ordered: bool,
    #[serde(default, deserialize_with = "lenient::optional_word")]
    on_dead: Option<OnDead>,
    receipts: Option<bool>,
    receipt_timeout: Option<Serde<Duration>>,
    delivery_limit: Option<u32>,
    lease: Option<Serde<Duration>>,
    url: Option<String>,
    secret_env: Option<OneOrMore>,
    secret_file: Option<OneOrMore>,
    timeout: Option<Serde<Duration>>,
    concurrency: Option<usize>,
    rate_limit: Option<f64>,
    keep_result: Option<bool>,
    headers: Option<BTreeMap<String, String>>,
    headers_env: Option<BTreeMap<String, String>>,
    headers_file: Option<BTreeMap<String, String>>,
    forward_headers: Option<OneOrMore>,
}

#[derive(Deserialize, Default, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
enum ModeName {
    #[default]
    Amqp,
    Pull,
    Push,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "lowercase")]
enum QueueTypeName {
    Quorum,
    Classic,
}

impl Section {
    pub(super) fn resolve(
        &self,
        name: &str,
        rules: &EventRules,
        earlier: &[Subscription],
    ) -> Result<Subscription, Mistake> {
        check_section_name(name)?;
        self.refuse_inapplicable()?;
        let retry = self.ladder()?;
        let subscription = Subscription {
            name: name.to_owned(),
            queue: self.queue.as_deref().unwrap_or(name).to_owned(),
            queue_type: self.queue_type()?,
            mode: self.mode()?,
            dead_letter_queue: self.dead_letter_queue,
            receipt_timeout: self.receipt_timeout()?,
            outage_limit: self.outage_limit()?,
            pause: None,
            ordered: self.ordered,
            on_dead: self.on_dead.unwrap_or_default(),
            bindings: self.bindings(rules)?.collect(),
            // Pull and push retry in Postgres, and need no wait queues.
            delays: (retry.iter().copied())
                .filter(|delay| !delay.is_zero() && self.mode == ModeName::Amqp)
                .collect(),
            retry,
        };
        check_queue(&subscription, earlier)?;
        Ok(subscription)
    }

    pub(super) fn endpoint(
        &self,
        name: &str,
        inputs: &Inputs,
    ) -> Result<Option<Endpoint>, Mistake> {
        if self.mode != ModeName::Push {
            return Ok(None);
        }
        let url = self.url.as_deref().and_then(|url| Url::parse(url).ok());
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
        let concurrency = self.concurrency.unwrap_or(50);
        require((1..=1000).contains(&concurrency), "concurrency", "must be 1 to 1000")?;
        Ok(Some(Endpoint {
            subscription: name.to_owned(),
            url: url.ok_or_else(|| Mistake::new("url", "push needs an http:// or https:// URL"))?,
            secrets: inputs.secrets(
                self.secret_env.as_ref(),
                self.secret_file.as_ref(),
                Secret::standard,
            )?,
            timeout: working_time("timeout", self.timeout.as_deref())?,
            concurrency,
            rate_limit: endpoint::rate_limit(self.rate_limit)?,
            keep_result: self.keep_result.unwrap_or(false),
            headers: endpoint::headers(
                [&self.headers, &self.headers_env, &self.headers_file],
                inputs,
            )?,
            forward_headers: endpoint::forward_headers(self.forward_headers.as_ref())?,
        }))
    }

    fn is_declared(&self) -> bool {
        self.declare.unwrap_or(true)
    }

    fn refuse_inapplicable(&self) -> Result<(), Mistake> {
        let is_classic = self.queue_type == Some(QueueTypeName::Classic);
        let amqp = (self.mode == ModeName::Amqp, "mode = \"amqp\"");
        let pull = (self.mode == ModeName::Pull, "mode = \"pull\"");
        let push = (self.mode == ModeName::Push, "mode = \"push\"");
        let declared = (self.is_declared(), "a queue that the gateway declares");
        let is_tracked = self.mode != ModeName::Amqp || self.receipts == Some(true);
        let tracked = (is_tracked, "pull, push, or `receipts = true`");
        let conditions = [
            ("outage_limit", self.outage_limit.is_some(), tracked),
            ("ordered", self.ordered, tracked),
            // Someone else's bindings would let messages in out of turn.
            ("ordered", self.ordered, declared),
            ("ordered", self.ordered, (!self.topics.is_empty(), "`topics`")),
            ("on_dead", self.on_dead.is_some(), (self.ordered, "ordered = true")),
            ("receipts", self.receipts.is_some(), amqp),
            (
                "receipt_timeout",
                self.receipt_timeout.is_some(),
                (self.receipts == Some(true), "receipts = true"),
            ),
            ("delivery_limit", self.delivery_limit.is_some(), amqp),
            ("delivery_limit", self.delivery_limit.is_some(), declared),
            ("delivery_limit", self.delivery_limit.is_some(), (!is_classic, "a quorum queue")),
            ("lease", self.lease.is_some(), pull),
            ("url", self.url.is_some(), push),
            ("secret_env", self.secret_env.is_some(), push),
            ("secret_file", self.secret_file.is_some(), push),
            ("headers_file", self.headers_file.is_some(), push),
            ("timeout", self.timeout.is_some(), push),
            ("concurrency", self.concurrency.is_some(), push),
            ("rate_limit", self.rate_limit.is_some(), push),
            ("keep_result", self.keep_result.is_some(), push),
            ("headers", self.headers.is_some(), push),
            ("headers_env", self.headers_env.is_some(), push),
            ("forward_headers", self.forward_headers.is_some(), push),
            ("queue_type", self.queue_type.is_some(), declared),
            ("max_priority", self.max_priority.is_some(), (is_classic, "queue_type = \"classic\"")),
        ];
        conditions.into_iter().try_for_each(|(setting, is_set, (applies, condition))| {
            require(!is_set || applies, setting, &format!("applies only with {condition}"))
        })
    }

    fn bindings(&self, rules: &EventRules) -> Result<impl Iterator<Item = Binding>, Mistake> {
        let exchange = rules
            .exchange(self.exchange.as_deref())
            .map_err(|invalid| Mistake::new("exchange", invalid.reason))?;
        check_patterns("topics", &self.topics)?;
        if exchange.is_empty() {
            let reason = "the default exchange routes by queue name and takes no topics";
            require(self.topics.is_empty(), "topics", reason)?;
        } else if self.is_declared() {
            require(!self.topics.is_empty(), "topics", "needs a pattern, such as [\"order.*\"]")?;
        }
        let bind =
            move |topic: &String| Binding { exchange: exchange.to_string(), topic: topic.clone() };
        Ok(self.topics.iter().map(bind))
    }

    fn ladder(&self) -> Result<Vec<Duration>, Mistake> {
        let Some(delays) = &self.retry else { return Ok(DEFAULT_RETRY.to_vec()) };
        require(delays.len() <= MAX_RETRIES, "retry", "holds at most 100 delays")?;
        let is_usable = |delay: &Serde<Duration>| {
            **delay <= limits::RETRY_DELAY && delay.subsec_nanos().is_multiple_of(1_000_000)
        };
        require(
            delays.iter().all(is_usable),
            "retry",
            "a delay is whole milliseconds, up to 30 days",
        )?;
        Ok(delays.iter().map(|delay| **delay).collect())
    }

    fn receipt_timeout(&self) -> Result<Duration, Mistake> {
        let time =
            self.receipt_timeout.map_or_else(subscription::default_receipt_timeout, |time| *time);
        let is_usable = (Duration::from_secs(1)..=limits::RETRY_DELAY).contains(&time);
        require(is_usable, "receipt_timeout", "must be between 1s and 30 days")?;
        Ok(time)
    }

    fn outage_limit(&self) -> Result<Duration, Mistake> {
        let time = self.outage_limit.map_or_else(subscription::default_outage_limit, |time| *time);
        require(time <= limits::RETRY_DELAY, "outage_limit", "must be at most 30 days")?;
        Ok(time)
    }

    fn queue_type(&self) -> Result<Option<QueueType>, Mistake> {
        let max_priority = self.max_priority;
        let is_usable = max_priority.is_none_or(|max| (1..=limits::PRIORITY).contains(&max));
        require(is_usable, "max_priority", "must be 1 to 10")?;
        Ok(self.is_declared().then_some(match self.queue_type {
            Some(QueueTypeName::Classic) => QueueType::Classic { max_priority },
            Some(QueueTypeName::Quorum) | None => QueueType::Quorum,
        }))
    }

    fn mode(&self) -> Result<Mode, Mistake> {
        Ok(match self.mode {
            ModeName::Amqp => {
                let delivery_limit = self.delivery_limit.unwrap_or(5);
                require(delivery_limit > 0, "delivery_limit", "must be 1 or more")?;
                Mode::Amqp { receipts: self.receipts.unwrap_or(false), delivery_limit }
            }
            ModeName::Pull => Mode::Pull { lease: working_time("lease", self.lease.as_deref())? },
            ModeName::Push => Mode::Push,
        })
    }
}

/// How long a consumer has for one message.
fn working_time(setting: &str, given: Option<&Duration>) -> Result<Duration, Mistake> {
    let time = given.copied().unwrap_or(Duration::from_secs(30));
    require(
        !time.is_zero() && time <= limits::LEASE,
        setting,
        "must be more than 0 and at most 12h",
    )?;
    Ok(time)
}

fn check_queue(subscription: &Subscription, earlier: &[Subscription]) -> Result<(), Mistake> {
    let queues = |of: &Subscription| {
        let dead = of.dead_letter_queue.then(|| of.dead_queue());
        std::iter::once(of.queue.clone()).chain(dead)
    };
    for queue in queues(subscription) {
        check_name("queue", &queue).map_err(|invalid| Mistake::new("queue", invalid.reason))?;
        let is_reserved = queue.starts_with("amq.") || queue.starts_with("ackgate.");
        require(!is_reserved, "queue", "must not start with `amq.` or `ackgate.`")?;
        if let Some(other) = earlier.iter().find(|other| queues(other).any(|used| used == queue)) {
            return Err(Mistake::new(
                "queue",
                format!("{queue:?} belongs to subscription {}", other.name),
            ));
        }
    }
    Ok(())
}
