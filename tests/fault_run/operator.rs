//! An operator who makes every kind of call while the faults strike, and keeps a ledger. None of these
//! calls mends a fault: they concern only messages that were chosen beforehand, and dead letters.

use std::{
    iter::{once, repeat_n},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use serde_json::{Value, json};
use tokio::{sync::Semaphore, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::{
    events::{self, Treatment},
    history::{Answer, Backfill, Operations, Pause, Sent},
    producers::DEADLINE,
    system::System,
};
use crate::support::{client, pause, until};

const PAUSED: [&str; 3] = ["pull", "ordered-pull", "push"];

pub struct Operator {
    system: Arc<System>,
    client: reqwest::Client,
    ledger: Mutex<Operations>,
    calls: Mutex<JoinSet<()>>,
    calls_at_once: Semaphore,
    stop_pausing: CancellationToken,
    backfill_steps: AtomicUsize,
}

impl Operator {
    /// Its rounds go on until the tasks are dropped.
    pub fn start(system: Arc<System>) -> (Arc<Self>, JoinSet<()>) {
        let (ledger, calls, stop_pausing, backfill_steps) = Default::default();
        let calls_at_once = Semaphore::new(16);
        let operator = Arc::new(Self {
            system,
            client: client(),
            ledger,
            calls,
            calls_at_once,
            stop_pausing,
            backfill_steps,
        });
        let mut tasks = JoinSet::new();
        tasks.spawn(operator.clone().see_to_dead_letters());
        tasks.spawn(operator.clone().backfill());
        tasks.spawn(operator.clone().pause_and_resume());
        (operator, tasks)
    }

    /// Makes the call that the event's treatment asks for, if any.
    pub fn note_accepted(self: &Arc<Self>, serial: u64, id: &str) {
        use Treatment::*;
        let (after, path, body) = match events::treatment(serial) {
            CancelledAtOnce => (0, format!("/messages/{id}/cancel"), json!({})),
            CancelledWhileScheduled => (serial % 2500, format!("/messages/{id}/cancel"), json!({})),
            Discarded => (
                serial % 400,
                "/discards".into(),
                json!({"message_ids": [id], "status": "published"}),
            ),
            Erased => (serial % 800, "/erasures".into(), json!({"message_ids": [id]})),
            Reprocessed => (
                1500,
                "/replays".into(),
                json!({"message_ids": [id], "status": "consumed", "subscription": events::subscriptions(serial)[0]}),
            ),
            Plain | Scheduled | Expires | ExpiresWhileScheduled => return,
        };
        let operator = self.clone();
        self.calls.lock().unwrap().spawn(async move {
            // A discard has nothing to do until the message is published, nor a replay until it is consumed.
            let awaits_status = matches!(events::treatment(serial), Discarded | Reprocessed);
            let repeats = repeat_n(after.max(400), if awaits_status { 19 } else { 0 });
            for wait in once(after).chain(repeats) {
                pause(wait).await;
                let call = operator.change_one(&path, &body).await;
                if call.answer != Answer::No {
                    operator.ledger.lock().unwrap().calls.insert(serial, call);
                    break;
                }
            }
        });
    }

    async fn change_one(&self, path: &str, body: &Value) -> Sent<()> {
        let _turn = self.calls_at_once.acquire().await;
        let began = Instant::now();
        let answer = match self.post(path, body).await {
            Answer::Yes(body) if body["matched"] != 0 => Answer::Yes(()),
            Answer::Unknown => Answer::Unknown,
            _ => Answer::No,
        };
        Sent { answer, began, ended: Instant::now() }
    }

    /// Returns once each kind of call has worked, so that the rules about it have been put to use.
    pub async fn until_every_call_has_worked(&self) {
        use Treatment::*;
        let ledger = || self.ledger.lock().unwrap();
        for wanted in [CancelledWhileScheduled, Discarded, Erased, Reprocessed] {
            let has_worked = |(serial, call): (&u64, &Sent<()>)| {
                events::treatment(*serial) == wanted && call.answer == Answer::Yes(())
            };
            let what = format!("a message has been {wanted:?}");
            until(&what, async || ledger().calls.iter().any(has_worked)).await;
        }
        until("a pause has held", async || !ledger().pauses.is_empty()).await;
    }

    /// Returns once the last call on a single message, and a backfill of every archive, have been answered.
    pub async fn wind_down(&self) {
        self.stop_pausing.cancel();
        let calls = std::mem::take(&mut *self.calls.lock().unwrap());
        calls.join_all().await;
        // A backfill walks all that is stored, so only the time between two of its steps has a limit.
        while self.is_backfill_due() {
            let before = self.backfill_steps.load(Relaxed);
            let has_moved = || self.backfill_steps.load(Relaxed) > before;
            until("the backfill moves on", async || has_moved() || !self.is_backfill_due()).await;
        }
    }

    pub fn ledger(&self) -> Operations {
        Operations { archives: self.system.archives(), ..self.ledger.lock().unwrap().clone() }
    }

    async fn post(&self, path: &str, body: &Value) -> Answer<Value> {
        let instances = &self.system.instances;
        let url = instances[rand::random_range(..instances.len())].url() + path;
        let Ok(answer) = self.client.post(url).json(body).timeout(DEADLINE).send().await else {
            return Answer::Unknown;
        };
        match (answer.status().as_u16(), answer.json().await) {
            (200, Ok(body)) => Answer::Yes(body),
            (404 | 409, _) => Answer::No,
            (503, _) | (_, Err(_)) => Answer::Unknown,
            (status, Ok(body)) => panic!("{path} answered {status}: {body}"),
        }
    }

    async fn see_to_dead_letters(self: Arc<Self>) {
        let dead = |name| json!({"status": "dead", "subscription": name});
        loop {
            for name in events::DEAD_ARE_REPLAYED {
                self.post("/replays", &dead(name)).await;
            }
            self.post("/discards", &dead(events::DEAD_ARE_DISCARDED)).await;
            pause(500).await;
        }
    }

    fn is_backfill_due(&self) -> bool {
        let done = self.ledger.lock().unwrap().backfills.last().map_or(0, |last| last.archives);
        done < self.system.archives_recorded.load(Relaxed)
    }

    async fn backfill(self: Arc<Self>) {
        let path = format!("/subscriptions/{}/backfill?step_seconds=1", events::BACKFILLED);
        loop {
            pause(200).await;
            if !self.is_backfill_due() {
                continue;
            }
            let (archives, mut step) = (self.system.archives_recorded.load(Relaxed), path.clone());
            loop {
                match self.post(&step, &json!({"since": "2000-01-01T00:00:00Z"})).await {
                    Answer::Yes(done) => match done["next_cursor"].as_str() {
                        Some(cursor) => step = format!("{path}&cursor={cursor}"),
                        None => break,
                    },
                    _ => {
                        pause(200).await;
                        continue;
                    }
                }
                self.backfill_steps.fetch_add(1, Relaxed);
            }
            self.ledger
                .lock()
                .unwrap()
                .backfills
                .push(Backfill { archives, ended: Instant::now() });
        }
    }

    /// It goes on resuming after the stop, since a pause whose answer was lost may yet take effect.
    async fn pause_and_resume(self: Arc<Self>) {
        for (number, name) in PAUSED.into_iter().cycle().enumerate() {
            let path = format!("/subscriptions/{name}");
            if !self.stop_pausing.is_cancelled() {
                let reason = format!("number {number}");
                let paused = self.post(&format!("{path}/pause"), &json!({"reason": reason})).await;
                if matches!(paused, Answer::Yes(_)) {
                    self.watch_pause(name, &reason).await;
                }
            }
            while self.post(&format!("{path}/resume"), &json!({})).await == Answer::Unknown {
                pause(100).await;
            }
            // Healing starts its wait afresh after a pause, and needs time to get through it.
            self.stop_pausing.run_until_cancelled(pause(20_000)).await;
            pause(200).await;
        }
    }

    /// An earlier resume whose answer was lost may end the pause, so it is noted only if it has held.
    async fn watch_pause(&self, subscription: &'static str, reason: &str) {
        let began = Instant::now();
        pause(1000).await;
        let path = format!("/subscriptions/{subscription}/pull");
        let pulled = match self.post(&path, &json!({"wait_seconds": 0})).await {
            Answer::Yes(body) => body["messages"].as_array().unwrap().clone(),
            _ => Vec::new(),
        };
        let pulled = pulled.iter().map(|it| it["message_id"].to_string()).collect();
        let during = began..Instant::now();
        let still = format!("ackgate.subscriptions WHERE pause ->> 'reason' = '{reason}'");
        if let Ok(1) = self.system.world.try_count(&still).await {
            self.ledger.lock().unwrap().pauses.push(Pause { subscription, during, pulled });
        }
    }
}
