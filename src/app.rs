//! Wires the parts together, starts their jobs, and stops them in order.

use std::{sync::Arc, time::Duration};

use anyhow::{bail, ensure};
use futures_util::future::select_all;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::{
    accept::Intake,
    broker::Address,
    config::Config,
    consume::{
        emit::Emissions,
        pull::Puller,
        push::PusherStarter,
        readers::Readers,
        receipt::Receipts,
        reports::{QueueProgress, Reports},
    },
    http,
    maintain::{
        clock::Clock, expiry::Expirer, healing::Healer, isolation::Isolator, prune::Pruner,
        recovery::Recoverer, retention::Retention,
    },
    model::access::OpenAccess,
    observe::{
        history::History,
        states::{StateClock, States},
        stats::StatsReader,
        statuses::Statuses,
        totals::TotalsWriter,
        waiting::Waiters,
    },
    publish::{Relay, router::Router},
    runtime::{health::Jobs, stage::Stage, stop_signals::StopSignals},
    store::Store,
    subscriptions::{self, Reloader, SettingsFile, Topology, TopologyKeeper, manage::Manager},
};

/// The stages in the order in which they stop, with the seconds that each may take. Each stage
/// hands its last work to the next. Together they take less than the ten seconds after which
/// `docker stop` kills the process.
const STAGES: [(&str, u64); 4] = [("requests", 4), ("writes", 1), ("relay", 3), ("last", 1)];

pub async fn serve(
    (file, config): (SettingsFile, Config),
    open_access: OpenAccess,
    store: Store,
    brokers: Vec<Address>,
    listener: TcpListener,
    drain_delay: Duration,
) -> anyhow::Result<()> {
    let mut signals = StopSignals::listen()?;
    let pending = store.pending_migrations().await?;
    ensure!(pending == 0, "the database lacks {pending} migrations; run `ackgate migrate`");
    // This fails if the database needs a newer version, before anything is written to it.
    store.current_catalog().await?;
    store.catch_up_counters().await?;
    let deployment = store.deployment().await?;
    file.check_start(&config, &deployment)?;
    subscriptions::record(&config, &store).await?;

    let jobs = Jobs::default();
    let mut stages =
        STAGES.map(|(name, seconds)| Stage::new(name, Duration::from_secs(seconds), &jobs));
    let [requests, writes, relaying, last] = &mut stages;

    let exchange = config.rules.exchange.clone();
    let topology = Arc::new(Topology::default());
    let (reloader, config) = Reloader::new(file, config, store.clone(), topology.clone());
    requests.run(reloader);
    last.run(TopologyKeeper::new(
        topology.clone(),
        store.clone(),
        exchange.clone(),
        deployment.name,
        brokers,
    ));
    last.run(TotalsWriter::new(store.clone()));

    let relay = Relay::new(store.clone(), topology.clone(), exchange);
    relay.workers().for_each(|worker| relaying.run(worker));

    let (intake, writer) = Intake::new(store.clone(), relay.clone(), jobs.clone());
    writes.run(writer);
    let progress = QueueProgress::default();
    let (reports, recorder) = Reports::new(store.clone(), progress.clone());
    writes.run(recorder);
    let (emissions, emitter) = Emissions::new(store.clone(), relay.clone(), progress.clone());
    writes.run(emitter);

    let puller = Puller::new(store.clone(), reports.clone(), requests.stop.clone());
    let receipts = Arc::new(Receipts::new(store.clone(), config.clone()));
    requests.run(Readers::new(
        store.clone(),
        topology.clone(),
        reports.clone(),
        receipts.clone(),
        config.clone(),
        jobs.clone(),
    ));
    let (pushers, starter) = PusherStarter::new(puller.clone(), config.clone(), jobs.clone());
    requests.run(starter);

    requests.run(Router::new(store.clone()));
    requests.run(Clock::new(store.clone()));
    requests.run(Recoverer::new(store.clone()));
    requests.run(Isolator::new(store.clone()));
    requests.run(Healer::new(store.clone(), topology.clone(), progress));
    requests.run(Retention::new(store.clone(), relay, config.clone()));
    requests.run(Pruner::new(store.clone(), topology.clone()));
    requests.run(Expirer::new(store.clone(), topology.clone()));
    let (statuses, status_reader) = Statuses::new(store.clone());
    // The status reader stops after the requests, because requests in progress still need it.
    writes.run(status_reader);
    let waiters = Waiters::new(statuses.clone(), requests.stop.clone());

    let states = Arc::new(States::new(store.clone(), topology.clone(), pushers, receipts));
    requests.run(StateClock::new(states.clone()));

    let history = History::new(store.clone());
    requests.run(history.clone());

    let draining = CancellationToken::new();
    let router = http::router(http::Services {
        config: config.clone(),
        open_access,
        stats: StatsReader::new(store.clone(), topology.clone(), states, jobs),
        history,
        cursors: http::Cursors::new(deployment.secret),
        store: store.clone(),
        manager: Manager::new(store.clone(), topology.clone()),
        intake,
        puller,
        reports,
        emissions,
        statuses,
        waiters,
        draining: draining.clone(),
    });
    tracing::info!(address = %listener.local_addr()?, version = env!("CARGO_PKG_VERSION"), "listening");
    let idle_timeout = move || config.borrow().idle_timeout;
    requests.spawn(http::serve(listener, router, idle_timeout, requests.stop.clone()));

    let any_crash = select_all(stages.iter_mut().map(|stage| Box::pin(stage.crashed())));
    let drained = async {
        signals.next().await;
        draining.cancel();
        if !drain_delay.is_zero() {
            tracing::info!(?drain_delay, "unready, but serving on; another signal stops at once");
            let _ = tokio::time::timeout(drain_delay, signals.next()).await;
        }
    };
    let crash = tokio::select! {
        () = drained => None,
        // A gateway that accepts events but no longer relays them must not look healthy.
        (crash, ..) = any_crash => Some(crash),
        reason = topology.refusal() => Some(reason.to_owned()),
        reason = store.until_outdated() => Some(reason.to_owned()),
    };
    tracing::info!("shutting down");
    for stage in stages {
        stage.finish().await;
    }
    crash.map_or(Ok(()), |crash| bail!(crash))
}
