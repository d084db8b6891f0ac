//! A database and a vhost that belong to one test.

use std::{cell::RefCell, collections::BTreeSet};

use futures_util::StreamExt;
use lapin::{
    Channel, Connection, ConnectionProperties,
    message::Delivery,
    options::{BasicConsumeOptions, ConfirmSelectOptions, QueueDeclareOptions},
};
use reqwest::Method;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Connection as _, PgConnection};
use url::Url;

use super::{Gateway, Launch, PATIENCE, Server, eventually, pause, until};

#[derive(Clone)]
pub struct World {
    pub name: String,
    pub postgres: Server,
    pub rabbitmq: Server,
    pub database_url: Url,
    pub amqp_url: Url,
}

/// Hundreds of idle databases and vhosts would cost the shared servers time, for autovacuum and for the
/// queues' heartbeats. A gateway may outlive its `World`, so these go only when the test's thread ends.
struct Leftover(World);

thread_local! {
    static LEFTOVERS: RefCell<Vec<Leftover>> = RefCell::default();
}

impl Drop for Leftover {
    fn drop(&mut self) {
        #[tokio::main(flavor = "current_thread")]
        async fn delete(world: World) {
            world.as_admin(&format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", world.name)).await;
            // The broker may still be starting a queue that the killed gateway declared. Deleting that
            // queue now can crash RabbitMQ 3.10's `rabbit_fifo_dlx_sup`, and so break every later test.
            // The broker does not tell when the start is over. No test waits for this pause.
            pause(10_000).await;
            // The test may have deleted it.
            let _ = world.try_to_manage(Method::DELETE, "vhosts/VHOST", json!({})).await;
        }
        let world = self.0.clone();
        std::thread::spawn(|| delete(world));
    }
}

impl World {
    pub async fn new() -> Self {
        let world = Self::on(Server::shared_postgres(), Server::shared_rabbitmq()).await;
        LEFTOVERS.with_borrow_mut(|all| all.push(Leftover(world.clone())));
        world
    }

    pub async fn with_own_broker() -> Self {
        Self::on(Server::shared_postgres(), Server::start("rabbitmq")).await
    }

    pub async fn on(postgres: Server, rabbitmq: Server) -> Self {
        let name = format!("test_{:016x}", rand::random::<u64>());
        let database_url = postgres.url.join(&name).unwrap();
        let amqp_url = rabbitmq.url.join(&format!("/{name}")).unwrap();
        let world = Self { name, postgres, rabbitmq, database_url, amqp_url };
        world.as_admin(&format!("CREATE DATABASE {}", world.name)).await;
        world.add_vhost().await;
        world
    }

    /// Another database beside this world's, on the same vhost. `options` are those of `CREATE DATABASE`.
    pub async fn with_another_database(&self, options: &str) -> Self {
        let name = format!("test_{:016x}", rand::random::<u64>());
        self.as_admin(&format!("CREATE DATABASE {name} {options}")).await;
        Self { database_url: self.postgres.url.join(&name).unwrap(), ..self.clone() }
    }

    pub async fn add_vhost(&self) {
        self.manage(Method::PUT, "vhosts/VHOST", json!({})).await;
        let everything = json!({"configure": ".*", "write": ".*", "read": ".*"});
        self.manage(Method::PUT, "permissions/VHOST/ackgate", everything).await;
    }

    pub fn launch(&self, settings: &str) -> Launch {
        self.connect(Launch::new(settings))
    }

    pub fn connect(&self, launch: Launch) -> Launch {
        launch.env("DATABASE_URL", &self.database_url).env("AMQP_URL", &self.amqp_url)
    }

    /// A gateway that has declared its topology.
    pub async fn gateway(&self, settings: &str) -> Gateway {
        self.launch(settings).connected().await
    }

    /// Runs SQL from outside this world's database.
    pub async fn as_admin(&self, sql: &str) {
        let mut db = PgConnection::connect(self.postgres.url.as_str()).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut db).await.unwrap();
    }

    pub async fn set_synchronous_standbys(&self, names: &str) {
        self.as_admin(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'")).await;
        self.as_admin("SELECT pg_reload_conf()").await;
    }

    /// Gives the database the empty schema of an earlier release.
    pub async fn migrate_to(&self, last_migration: i64) {
        let mut migrator = sqlx::migrate!();
        migrator.dangerous_set_table_name("ackgate.migrations");
        migrator.create_schema("ackgate");
        migrator.run_to(last_migration, &mut self.db().await).await.unwrap();
    }

    pub async fn db(&self) -> PgConnection {
        PgConnection::connect(self.database_url.as_str()).await.unwrap()
    }

    /// An update of many rows can deadlock with the gateway. Postgres then undoes it, so it is run again.
    pub async fn sql(&self, sql: &str) {
        until("the statement runs without a deadlock", async || {
            match sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut self.db().await).await {
                Ok(_) => true,
                Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("40P01") => {
                    false
                }
                Err(error) => panic!("{sql}: {error}"),
            }
        })
        .await;
    }

    /// `SELECT count(*) FROM …`
    pub async fn count(&self, from: &str) -> usize {
        self.try_count(from).await.unwrap()
    }

    /// Fails while Postgres is away.
    pub async fn try_count(&self, from: &str) -> sqlx::Result<usize> {
        let query =
            sqlx::query_scalar::<_, i64>(AssertSqlSafe(format!("SELECT count(*) FROM {from}")));
        let mut db = PgConnection::connect(self.database_url.as_str()).await?;
        Ok(query.fetch_one(&mut db).await? as usize)
    }

    pub async fn until_count(&self, from: &str, count: usize) {
        until(&format!("there are {count} of {from}"), async || self.count(from).await == count)
            .await;
    }

    pub async fn ids_with_status(&self, status: &str) -> BTreeSet<String> {
        let query = sqlx::query_scalar("SELECT id::text FROM ackgate.messages WHERE status = $1");
        query.bind(status).fetch_all(&mut self.db().await).await.unwrap().into_iter().collect()
    }

    pub async fn until_outbox_is_empty(&self) {
        self.until_count("ackgate.outbox", 0).await;
    }

    /// How many rows, in any table, belong to the subscriptions whose names start with this.
    pub async fn rows_of(&self, prefix: &str) -> sqlx::Result<usize> {
        let tables =
            ["deliveries", "tracker", "outbox", "lines", "streaks", "push_waits", "troubles"];
        let others = tables
            .map(|table| format!(" UNION ALL SELECT subscription FROM ackgate.{table}"))
            .concat();
        self.try_count(&format!(
            "(SELECT name FROM ackgate.subscriptions{others}) AS rows WHERE name ^@ '{prefix}'"
        ))
        .await
    }

    /// The queues, exchanges and bindings that mention this.
    pub async fn broker_objects(&self, text: &str) -> Vec<String> {
        let mut all = Vec::new();
        for kind in ["queues/VHOST?columns=name", "exchanges/VHOST?columns=name", "bindings/VHOST"]
        {
            all.extend(
                self.manage(Method::GET, kind, json!({}))
                    .await
                    .as_array()
                    .unwrap()
                    .iter()
                    .map(Value::to_string),
            );
        }
        all.retain(|each| each.contains(text));
        all
    }

    /// Calls the management API. `VHOST` in the path stands for this world's.
    pub async fn manage(&self, method: Method, path: &str, body: Value) -> Value {
        self.try_to_manage(method, path, body).await.unwrap()
    }

    async fn try_to_manage(
        &self,
        method: Method,
        path: &str,
        body: Value,
    ) -> Result<Value, String> {
        let path = format!("/api/{}", path.replace("VHOST", &self.name));
        let url = self.rabbitmq.management.as_ref().unwrap().join(&path).unwrap();
        let answer = super::client().request(method, url).json(&body).send().await.unwrap();
        match answer.status().is_success() {
            true => Ok(answer.json().await.unwrap_or_default()),
            false => Err(format!("{path}: {:?}", answer.text().await)),
        }
    }

    pub async fn add_queue(&self, name: &str, arguments: Value) {
        self.manage(
            Method::PUT,
            &format!("queues/VHOST/{name}"),
            json!({"durable": true, "arguments": arguments}),
        )
        .await;
    }

    pub async fn bind(&self, exchange: &str, topic: &str, queue: &str) {
        self.manage(
            Method::POST,
            &format!("bindings/VHOST/e/{exchange}/q/{queue}"),
            json!({"routing_key": topic}),
        )
        .await;
    }

    /// Gives the number of messages that it has thrown away.
    pub async fn purge(&self, queue: &str) -> u32 {
        self.channel().await.queue_purge(queue.into(), Default::default()).await.unwrap()
    }

    /// Deletes a queue and declares it again as it was, but without its bindings.
    pub async fn recreate(&self, queue: &str) {
        let path = format!("queues/VHOST/{queue}");
        // After an earlier fault, a gateway may have yet to declare it.
        let find = async || self.try_to_manage(Method::GET, &path, json!({})).await.ok();
        let arguments = eventually("the queue is there", find).await["arguments"].take();
        self.delete(&path).await;
        // A cluster refuses this while a gateway is declaring the same queue.
        let body = json!({"durable": true, "arguments": arguments});
        let declare = || self.try_to_manage(Method::PUT, &path, body.clone());
        until("it is declared again", async || declare().await.is_ok()).await;
    }

    pub async fn unbind(&self, topic: &str, queue: &str) {
        let channel = self.channel().await;
        channel
            .queue_unbind(queue.into(), "events".into(), topic.into(), Default::default())
            .await
            .unwrap();
    }

    /// A quorum queue that is suspended confirms nothing, just as one that has lost its quorum.
    pub async fn suspend(&self, queue: &str, is_suspended: bool) {
        let call = if is_suspended { "suspend" } else { "resume" };
        self.rabbitmq.command(&format!("ctl eval sys:{call}('{}_{queue}').", self.name)).await;
    }

    /// The policy is named `rude`.
    pub async fn set_policy(&self, queues: &str, definition: Value) {
        let policy = json!({"pattern": queues, "apply-to": "queues", "definition": definition});
        self.manage(Method::PUT, "policies/VHOST/rude", policy).await;
    }

    pub async fn delete(&self, path: &str) {
        self.manage(Method::DELETE, path, json!({})).await;
    }

    /// A channel in confirm mode, on a connection of its own.
    pub async fn channel(&self) -> Channel {
        let connection =
            Connection::connect(self.amqp_url.as_str(), ConnectionProperties::default())
                .await
                .unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(ConfirmSelectOptions::default()).await.unwrap();
        channel
    }

    /// Publishes as a program that knows nothing of the gateway would.
    pub async fn publish(&self, exchange: &str, routing_key: &str, id: Option<&str>, body: &[u8]) {
        let mut properties = lapin::BasicProperties::default().with_delivery_mode(2);
        if let Some(id) = id {
            properties = properties.with_message_id(id.into());
        }
        self.publish_with(exchange, routing_key, properties, body).await;
    }

    pub async fn publish_with(
        &self,
        exchange: &str,
        routing_key: &str,
        properties: lapin::BasicProperties,
        body: &[u8],
    ) {
        let channel = self.channel().await;
        let publish = channel.basic_publish(
            exchange.into(),
            routing_key.into(),
            Default::default(),
            body,
            properties,
        );
        assert!(publish.await.unwrap().await.unwrap().is_ack());
    }

    pub async fn send_receipt(&self, routing_key: &str, id: &str, outcome: &str) {
        let receipt = json!({"message_id": id, "outcome": outcome}).to_string();
        self.publish("ackgate.receipts", routing_key, None, receipt.as_bytes()).await;
    }

    /// Rejects the next message of a queue, once there is one.
    pub async fn reject_next(&self, queue: &str) {
        let channel = self.channel().await;
        let next = async || channel.basic_get(queue.into(), Default::default()).await.unwrap();
        eventually("a message comes", next).await.reject(Default::default()).await.unwrap();
        channel.close(200, "".into()).await.unwrap();
    }

    /// `None` if there is no such queue.
    pub async fn depth(&self, queue: &str) -> Option<usize> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let found =
            self.channel().await.queue_declare(queue.into(), passive, Default::default()).await;
        found.ok().map(|queue| queue.message_count() as usize)
    }

    /// Takes everything that is in a queue now.
    pub async fn drain(&self, queue: &str) -> Vec<Delivery> {
        let depth = self.depth(queue).await.expect("the queue exists");
        let channel = self.channel().await;
        let consumer = channel.basic_consume(
            queue.into(),
            "".into(),
            BasicConsumeOptions::default(),
            Default::default(),
        );
        let mut consumer = consumer.await.unwrap();
        let mut deliveries = Vec::new();
        while deliveries.len() < depth {
            let delivery =
                tokio::time::timeout(PATIENCE, consumer.next()).await.unwrap().unwrap().unwrap();
            delivery.ack(Default::default()).await.unwrap();
            deliveries.push(delivery);
        }
        channel.close(200, "".into()).await.unwrap();
        deliveries
    }

    /// The ids of everything in a queue, sorted, with any duplicates.
    pub async fn drain_ids(&self, queue: &str) -> Vec<String> {
        let deliveries = self.drain(queue).await;
        let mut ids: Vec<_> = deliveries
            .iter()
            .map(|each| each.properties.message_id().as_ref().unwrap().to_string())
            .collect();
        ids.sort();
        ids
    }
}
