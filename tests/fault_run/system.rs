//! The servers, gateways and consumers of one run, with a proxy on every link.

use futures_util::future::join_all;
use url::Url;

use super::{Fault, Plan, events};
use crate::support::{Consumer, Gateway, MODES, Proxy, Reply, Server, World, until};

pub struct System {
    /// Its database URL is the one address behind which Postgres fails over.
    pub world: World,
    pub database: Proxy,
    /// With the URL that leads through it.
    pooler: Option<(Server, Url)>,
    pub standby: Option<Server>,
    pub brokers: Vec<Server>,
    pub instances: Vec<Instance>,
    pub consumers: Vec<Consumer>,
    /// Counts the changes to the settings.
    pub version: usize,
}

pub struct Instance {
    pub gateway: Gateway,
    /// Keeps the address the same across restarts.
    front: Proxy,
    pub database: Proxy,
    pub brokers: Vec<Proxy>,
}

impl Instance {
    pub fn url(&self) -> String {
        self.front.url.as_str().trim_end_matches('/').to_owned()
    }
}

impl System {
    pub async fn start(plan: &Plan) -> Self {
        let (is_cluster, pool_mode) = (plan.is_cluster, plan.pool_mode.as_deref());
        let mut brokers = vec![Server::start("rabbitmq")];
        for _ in 0..if is_cluster { 2 } else { 0 } {
            brokers.push(Server::start_with("rabbitmq", &[("JOIN", brokers[0].url.as_str())]));
        }
        let mut world = World::on(Server::start("postgres"), brokers[0].clone()).await;
        let database = Proxy::to(&world.database_url).await;
        world.database_url = database.url.clone();
        let pooler = tokio::task::block_in_place(|| {
            pool_mode.map(|mode| Server::pgbouncer(&database.url, mode))
        });
        if pooler.is_some() {
            world.sql("CREATE PUBLICATION everything FOR ALL TABLES").await;
        }
        let reply = |attempt: &crate::support::Attempt| {
            events::serial_of(&attempt.payload)
                .map_or(Reply::GiveUp, |serial| events::reply(serial, attempt.number))
        };
        let mut consumers = join_all(MODES.map(|mode| Consumer::new(mode, reply))).await;
        for (name, mode) in events::ORDERED.into_iter().zip(MODES) {
            consumers.push(Consumer::named(name, mode, reply).await);
        }
        let mut system = Self {
            world,
            database,
            pooler,
            standby: None,
            brokers,
            instances: Vec::new(),
            consumers,
            version: 0,
        };
        if is_cluster || plan.kinds.contains(&Fault::FailOver) {
            system.add_standby().await;
        }
        for number in 0..if is_cluster { 3 } else { 2 } {
            system.add_instance(number).await;
        }
        system
    }

    async fn add_instance(&mut self, number: usize) {
        let node = |server: &Server| server.url.join(self.world.amqp_url.path()).unwrap();
        let mut nodes: Vec<Url> = self.brokers.iter().map(node).collect();
        nodes.rotate_left(number % self.brokers.len());
        let database =
            Proxy::to(self.pooler.as_ref().map_or(&self.world.database_url, |(_, url)| url)).await;
        let brokers = join_all(nodes.iter().map(Proxy::to)).await;
        let gateway = self.launch(&database, &brokers).await;
        let instance = Instance {
            front: Proxy::to(&gateway.url.parse().unwrap()).await,
            gateway,
            database,
            brokers,
        };
        self.consumers.iter_mut().for_each(|consumer| consumer.start(&nodes[0], &instance.url()));
        self.instances.push(instance);
    }

    async fn launch(&self, database: &Proxy, brokers: &[Proxy]) -> Gateway {
        let version = self.version;
        let section = |consumer: &Consumer| {
            let (topics, order) = match &*consumer.name {
                "pull" => ("'order.pull', 'order.all', 'keyed.shared'".to_owned(), ""),
                name @ ("amqp" | "push") => (format!("'order.{name}', 'order.all'"), ""),
                // Nobody is there to replay a dead letter.
                _ => ("'keyed.*'".to_owned(), "ordered = true\non_dead = 'skip'\n"),
            };
            let topics = format!("{topics}, 'added.{version}'");
            let working_time = match consumer.name.trim_start_matches("ordered-") {
                "pull" => "lease = '10s'",
                "push" => "timeout = '10s'",
                _ => "receipt_timeout = '10s'",
            };
            format!(
                "{}retry = ['100ms', '100ms', '{}ms']\n{working_time}\n{order}",
                consumer.settings.replace("'order.*'", &topics),
                500 + version
            )
        };
        let mut settings: String = self.consumers.iter().map(section).collect();
        if version > 0 {
            settings += "[subscriptions.added]\ntopics = ['order.all']";
        }
        let urls = Vec::from_iter(brokers.iter().map(|proxy| proxy.url.as_str())).join(",");
        self.world
            .launch(&settings)
            .env("DATABASE_URL", &database.url)
            .env("AMQP_URL", urls)
            .connected()
            .await
    }

    pub async fn restart(&mut self, number: usize) {
        let gateway =
            self.launch(&self.instances[number].database, &self.instances[number].brokers).await;
        self.instances[number].front.lead_to(&gateway.url.parse().unwrap());
        self.instances[number].gateway = gateway;
    }

    pub async fn add_standby(&mut self) {
        let primary = self.world.postgres.url.to_string();
        let start = move || Server::start_with("postgres", &[("PRIMARY", &primary)]);
        self.standby = Some(tokio::task::spawn_blocking(start).await.unwrap());
        self.world.set_synchronous_standbys("*").await;
        let synchronous = "pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'";
        until("the standby is synchronous", async || self.world.count(synchronous).await == 1)
            .await;
    }
}
