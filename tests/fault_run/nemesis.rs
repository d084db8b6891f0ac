//! Each fault strikes, is seen to have struck, lasts a while and is healed.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use rand::{RngExt, rngs::StdRng};
use reqwest::Method;
use serde_json::json;

use super::{losses, system::System};
use crate::support::{Gateway, Proxy, pause, until};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Fault {
    KillGateway,
    FreezeGateway,
    KillPostgres,
    CutPostgresLink,
    SilencePostgresLink,
    KillBroker,
    CutBrokerLink,
    SilenceBrokerLink,
    MemoryAlarm,
    EmptyBroker,
    Purge,
    /// By someone else, before the gateway can see it gone.
    RecreateQueue,
    DeleteBinding,
    DroppingPolicy,
    /// The broker comes back with its queues, from a definitions file, but without their messages.
    LoseDisk,
    /// With changed subscriptions.
    RollingRestart,
    /// Needs the cluster.
    KillLeader,
    /// To a synchronous standby, which any run with this fault has.
    FailOver,
}

/// Those that need neither a cluster nor a standby.
pub const FAULTS: [Fault; 16] = {
    use Fault::*;
    [
        KillGateway,
        FreezeGateway,
        KillPostgres,
        CutPostgresLink,
        SilencePostgresLink,
        KillBroker,
        CutBrokerLink,
        SilenceBrokerLink,
        MemoryAlarm,
        EmptyBroker,
        Purge,
        RecreateQueue,
        DeleteBinding,
        DroppingPolicy,
        LoseDisk,
        RollingRestart,
    ]
};

#[derive(Debug)]
pub struct Struck {
    pub fault: Fault,
    /// From a server's return until publishing resumed, or from a gateway's death until the last
    /// message that it had claimed was out.
    pub recovery: Option<Duration>,
}

impl Fault {
    pub async fn strike(self, system: &mut System, random: &mut StdRng) -> Struck {
        let number = random.random_range(..system.instances.len());
        let hold = random.random_range(0..2000);
        let is_long = random.random_ratio(1, 4);
        let instance = &system.instances[number];
        let (gateway, world) = (&instance.gateway, &system.world);
        let recovery = match self {
            Self::KillGateway => kill_gateway(system, number).await,
            Self::FreezeGateway => {
                gateway.freeze();
                // Long enough, now and then, for its claims and leases to run out.
                pause(hold + if is_long { 22_000 } else { 1000 }).await;
                gateway.signal(Signal::SIGCONT);
                None
            }
            Self::KillPostgres => {
                world.postgres.command("kill").await;
                until_unready(gateway, hold).await;
                world.postgres.command("start").await;
                Some(resumption(system).await)
            }
            Self::CutPostgresLink | Self::SilencePostgresLink => {
                if self == Self::CutPostgresLink {
                    instance.database.cut()
                } else {
                    instance.database.silence()
                }
                until_unready(gateway, hold).await;
                instance.database.heal();
                None
            }
            Self::KillBroker | Self::EmptyBroker => {
                world.rabbitmq.command("kill").await;
                until_metric(gateway, "ackgate_broker_up 0", 0).await;
                if self == Self::EmptyBroker {
                    world.rabbitmq.command("wipe").await;
                }
                world.rabbitmq.command("start").await;
                if self == Self::EmptyBroker {
                    world.add_vhost().await;
                }
                Some(resumption(system).await)
            }
            Self::CutBrokerLink | Self::SilenceBrokerLink => {
                instance.brokers.iter().for_each(if self == Self::CutBrokerLink {
                    Proxy::cut
                } else {
                    Proxy::silence
                });
                until_metric(gateway, "ackgate_broker_up 0", hold).await;
                instance.brokers.iter().for_each(Proxy::heal);
                None
            }
            Self::MemoryAlarm => {
                world.rabbitmq.command("ctl set_vm_memory_high_watermark 0.000001").await;
                until_metric(gateway, "ackgate_broker_alarm 1", hold).await;
                world.rabbitmq.command("ctl set_vm_memory_high_watermark 0.6").await;
                Some(resumption(system).await)
            }
            Self::Purge
            | Self::RecreateQueue
            | Self::DeleteBinding
            | Self::DroppingPolicy
            | Self::LoseDisk => {
                losses::strike(self, system, hold).await;
                None
            }
            Self::RollingRestart => {
                system.version += 1;
                for number in 0..system.instances.len() {
                    assert!(system.instances[number].gateway.terminate().await.success());
                    system.restart(number).await;
                }
                None
            }
            Self::KillLeader => kill_leader(system, hold).await,
            Self::FailOver => fail_over(system).await,
        };
        for instance in &system.instances {
            until_metric(&instance.gateway, "ackgate_database_up 1", 0).await;
            until_metric(&instance.gateway, "ackgate_broker_up 1", 0).await;
        }
        Struck { fault: self, recovery }
    }
}

async fn until_unready(gateway: &Gateway, then_hold: u64) {
    until("it is unready", async || gateway.get("/readyz").await.status == 503).await;
    pause(then_hold).await;
}

async fn until_metric(gateway: &Gateway, line: &str, then_hold: u64) {
    until(line, async || gateway.get("/metrics").await.text.contains(line)).await;
    pause(then_hold).await;
}

/// How long it takes until a gateway has had another publish confirmed.
async fn resumption(system: &System) -> Duration {
    let published = async || {
        let mut counts = Vec::new();
        for instance in &system.instances {
            let metrics = instance.gateway.get("/metrics").await.text;
            counts.extend(
                metrics
                    .lines()
                    .find(|line| line.starts_with("ackgate_published_total"))
                    .map(str::to_owned),
            );
        }
        counts
    };
    let started = Instant::now();
    let before = published().await;
    until("publishing resumes", async || published().await != before).await;
    started.elapsed()
}

async fn kill_gateway(system: &mut System, number: usize) -> Option<Duration> {
    system.instances[number].gateway.signal(Signal::SIGKILL);
    let killed = Instant::now();
    assert!(!system.instances[number].gateway.exit_status().await.success());
    let claimed = sqlx::query_scalar(
        "SELECT coalesce(array_agg(message_id)::text, '{}') FROM ackgate.outbox WHERE claimed_until IS NOT NULL",
    );
    let claimed: String = claimed.fetch_one(&mut system.world.db().await).await.unwrap();
    system.restart(number).await;
    system
        .world
        .until_count(&format!("ackgate.outbox WHERE message_id = ANY ('{claimed}')"), 0)
        .await;
    Some(killed.elapsed())
}

async fn kill_leader(system: &System, hold: u64) -> Option<Duration> {
    let queue = async |via: usize| {
        let world =
            crate::support::World { rabbitmq: system.brokers[via].clone(), ..system.world.clone() };
        world.manage(Method::GET, "queues/VHOST/pull", json!({})).await
    };
    until("the queue has three replicas", async || {
        queue(0).await["online"].as_array().is_some_and(|nodes| nodes.len() == 3)
    })
    .await;
    let leader = queue(0).await["leader"].as_str().unwrap().to_owned();
    // The first node's name has no port in it.
    let number = system
        .brokers
        .iter()
        .position(|node| leader.contains(&node.url.port().unwrap().to_string()))
        .unwrap_or(0);
    system.brokers[number].command("kill").await;
    let recovery = resumption(system).await;
    until("another node leads", async || {
        queue((number + 1) % 3).await["leader"].as_str().is_some_and(|now| now != leader)
    })
    .await;
    pause(hold).await;
    system.brokers[number].command("start").await;
    Some(recovery)
}

async fn fail_over(system: &mut System) -> Option<Duration> {
    system.world.postgres.command("kill").await;
    until_unready(&system.instances[0].gateway, 0).await;
    system.world.postgres = system.standby.take().unwrap();
    for statement in
        ["ALTER SYSTEM RESET synchronous_standby_names", "SELECT pg_reload_conf(), pg_promote()"]
    {
        system.world.as_admin(statement).await;
    }
    system.database.lead_to(&system.world.postgres.url);
    let recovery = resumption(system).await;
    system.add_standby().await;
    Some(recovery)
}
