//! The job that keeps one pusher running for each endpoint in the settings.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Payloads, PushJob, Pusher};
use crate::{
    config::LiveConfig,
    consume::pull::Puller,
    runtime::{
        health::Jobs,
        job::{self, Job, Run},
    },
};

/// By subscription, each with the token that retires it.
#[derive(Clone, Default)]
pub struct Pushers(Arc<Mutex<HashMap<String, Running>>>);

type Running = (Arc<Pusher>, CancellationToken);

impl Pushers {
    pub fn get(&self, subscription: &str) -> Option<Arc<Pusher>> {
        self.0.lock().get(subscription).map(|(pusher, _)| pusher.clone())
    }
}

pub struct PusherStarter {
    pushers: Pushers,
    puller: Arc<Puller>,
    payloads: Arc<Payloads>,
    config: LiveConfig,
    jobs: Jobs,
    tasks: TaskTracker,
}

impl PusherStarter {
    pub fn new(puller: Arc<Puller>, mut config: LiveConfig, jobs: Jobs) -> (Pushers, Self) {
        config.mark_changed();
        let pushers = Pushers::default();
        (
            pushers.clone(),
            Self {
                pushers,
                puller,
                payloads: Arc::default(),
                config,
                jobs,
                tasks: TaskTracker::new(),
            },
        )
    }
}

impl Job for PusherStarter {
    fn name(&self) -> &'static str {
        "push"
    }

    async fn wait(&mut self, run: &Run) {
        if !run.health.is_failing() && self.config.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// A pusher whose settings have changed finishes its requests beside the one that replaces it.
    async fn pass(&mut self, run: &Run) -> anyhow::Result<Duration> {
        let (config, mut running) = (self.config.borrow().clone(), self.pushers.0.lock());
        let outdated =
            running.extract_if(|_, (pusher, _)| !config.endpoints.contains(&pusher.endpoint));
        outdated.for_each(|(_, (_, retire))| retire.cancel());
        for endpoint in &config.endpoints {
            if !running.contains_key(&endpoint.subscription) {
                let pusher = Pusher::new(
                    self.puller.clone(),
                    self.payloads.clone(),
                    endpoint.clone(),
                    run.stop.clone(),
                )?;
                let retire = run.stop.child_token();
                self.tasks.spawn(job::supervise(
                    PushJob::new(pusher.clone()),
                    self.jobs.clone(),
                    retire.clone(),
                ));
                running.insert(endpoint.subscription.clone(), (pusher, retire));
            }
        }
        Ok(Duration::ZERO)
    }

    async fn finish(&mut self, _: &Run) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}
