//! No route and no AMQP input shows a key an id, a payload or an error that it may not read.

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    http::access::make_key,
    support::{Answer, Endpoint, Gateway, World},
};

/// `orders` and `hooks` are the other team's. The outsiders have one subscription in each mode.
fn subscriptions(push_url: &url::Url) -> String {
    format!(
        "[subscriptions.orders]\ntopics = ['order.*']\nmode = 'pull'\nordered = true\n\
        [subscriptions.hooks]\ntopics = ['order.pushed']\nmode = 'push'\nurl = '{push_url}'\nsecret_env = 'PUSH_SECRET'\n\
        [subscriptions.pulled]\ntopics = ['order.shared']\nmode = 'pull'\nretry = []\n\
        [subscriptions.read]\ntopics = ['user.*']\nreceipts = true\nretry = []\ndead_letter_queue = true\n\
        [subscriptions.legacy]\ndeclare = false\nreceipts = true\nretry = []\n"
    )
}
const OUTSIDERS_SUBSCRIPTIONS: [&str; 3] = ["pulled", "read", "legacy"];
const OUTSIDERS: [&str; 6] = [
    "sender --publish order.shared",
    "puller --subscription pulled",
    "reader --subscription read",
    "legacy --subscription legacy",
    "monitor --monitor",
    "both --publish user.* --subscription pulled --subscription read --monitor",
];
/// It is in each payload, header, key and error that the outsiders may not read.
const SECRET: &str = "s3cret";
const PAYLOAD: &str = "\"s3cret\"";

/// The other team's messages, and one that stands behind them in a line and that outsiders may read.
struct Scene {
    world: World,
    gateway: Gateway,
    keys: Vec<String>,
    secret_ids: Vec<String>,
    shared_id: String,
}

impl Scene {
    async fn new(push_url: &url::Url) -> Self {
        let world = World::new().await;
        world
            .add_queue("legacy", json!({"x-dead-letter-exchange": "ackgate.rejected.legacy"}))
            .await;
        let (owner, mut settings) =
            make_key("owner --operator --publish # --subscription orders").await;
        let mut keys = Vec::new();
        for arguments in OUTSIDERS {
            let (key, section) = make_key(arguments).await;
            keys.push(key);
            settings += &section;
        }
        let mut gateway = world.gateway(&(subscriptions(push_url) + &settings)).await;
        let send = async |gateway: &Gateway, path: &str| {
            let event = gateway.post_raw(&format!("/topics/{path}"), &[], PAYLOAD).await;
            event.id()
        };
        gateway.use_key(&owner);
        let dead = send(&gateway, "order.a?ordering_key=k&correlation_id=s3cret").await;
        gateway.pull(1).await;
        let nack = json!({"message_id": dead, "attempt": 1, "retry": false, "error": SECRET});
        gateway.consume("nack", nack).await.ok();
        let pushed = send(&gateway, "order.pushed?ordering_key=k&idempotency_key=s3cret").await;
        let scheduled = send(&gateway, "order.a?delay_seconds=3600").await;
        // Postgres refuses any change to this one, so a job sets it aside and quotes the cause.
        world.sql("CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE ''s3cret''; END';
            CREATE TRIGGER refuse BEFORE UPDATE ON ackgate.outbox FOR EACH ROW
            WHEN (NEW.status = 'unroutable') EXECUTE FUNCTION refuse()").await;
        let stuck = send(&gateway, "nowhere").await;
        gateway.until_stats(|stats| stats["jobs"].to_string().contains(&stuck)).await;
        gateway.until_stats(|stats| stats["subscriptions"][0]["state"] == "paused").await;
        gateway.use_key(&keys[0]);
        let shared =
            gateway.post_raw("/topics/order.shared?ordering_key=k&wait=published", &[], "1");
        let shared_id = shared.await.id();
        gateway.use_key(&owner);
        assert!(gateway.message(&shared_id).await.to_string().contains(&dead));
        Self { world, gateway, keys, secret_ids: vec![dead, pushed, scheduled, stuck], shared_id }
    }

    /// Sends all that someone who knows the ids can send to the broker, and waits until it is read.
    async fn send_by_amqp(&self) {
        let (world, mut receipts) = (&self.world, 0);
        for name in OUTSIDERS_SUBSCRIPTIONS {
            for id in &self.secret_ids {
                for outcome in ["consumed", "dead"] {
                    world.send_receipt(name, id, outcome).await;
                }
                let rejected = format!("ackgate.rejected.{name}");
                world.publish(&rejected, "order.a", Some(id), b"1").await;
                world.publish("", name, Some(id), b"2").await;
                if name != "pulled" {
                    world.reject_next(name).await;
                }
                receipts += 2;
            }
            let reason = if name == "legacy" { "needs_topics" } else { "unknown_message" };
            let series =
                format!(r#"receipts_refused_total{{reason="{reason}",subscription="{name}"}}"#);
            self.gateway.until_metric(&series, std::mem::take(&mut receipts)).await;
        }
        self.gateway
            .until_stats(|stats| stats.to_string().contains("give the subscription `topics`"))
            .await;
        let adopted = "ackgate.deliveries WHERE status = 'dead' AND subscription <> 'orders'";
        world.until_count(adopted, 4 * self.secret_ids.len()).await;
        world
            .until_count(
                "ackgate.events WHERE source = 'adopted:pulled'",
                2 * self.secret_ids.len(),
            )
            .await;
    }

    /// A request for each route of the spec, with each id and each subscription that it can name.
    async fn requests(&self) -> Vec<(Method, String, Value)> {
        let ids = &self.secret_ids;
        let leases = Vec::from_iter(ids.iter().map(|id| json!({"message_id": id, "attempt": 1})));
        let event = json!({"routing_key": "order.shared", "payload": 1, "idempotency_key": SECRET});
        let mut requests = Vec::new();
        for (route, operations) in
            self.gateway.get("/openapi.json").await.ok()["paths"].as_object().unwrap()
        {
            let bodies = match route.rsplit('/').next().unwrap() {
                "events" => vec![event.clone()],
                "batch" => vec![json!([event])],
                "pull" => vec![json!({"max": 100, "wait_seconds": 0})],
                "ack" | "replays" | "discards" | "erasures" => vec![json!({"message_ids": ids})],
                "extend" | "release" => vec![json!({"leases": leases})],
                "nack" => leases.clone(),
                _ => vec![json!({})],
            };
            let route = route.replace("{routing_key}", "order.shared");
            let names = OUTSIDERS_SUBSCRIPTIONS.into_iter().chain(["orders", "hooks"]);
            let mut paths = Vec::from_iter(names.map(|name| route.replace("{name}", name)));
            if route.contains("{id}") {
                paths = ids
                    .iter()
                    .chain([&self.shared_id])
                    .map(|id| route.replace("{id}", id))
                    .collect();
            }
            paths.dedup();
            for method in operations.as_object().unwrap().keys() {
                let method: Method = method.to_uppercase().parse().unwrap();
                for (path, body) in
                    paths.iter().flat_map(|path| bodies.iter().map(move |it| (path, it)))
                {
                    requests.push((method.clone(), path.clone(), body.clone()));
                }
            }
        }
        let searches = [
            "limit=1",
            "status=dead",
            "status=scheduled",
            "subscription=orders",
            "ordering_key=k",
            "payload=s3cret",
            "error=s3cret",
            "error_like=s3cret",
            "correlation_id=s3cret",
        ];
        requests
            .extend(searches.map(|query| (Method::GET, format!("/messages?{query}"), json!({}))));
        requests
    }
}

/// Takes out of an answer what the caller has supplied itself, and the gateway only gives back.
fn without_echoes(answer: &mut Value) {
    match answer {
        Value::Array(items) => items.iter_mut().for_each(without_echoes),
        Value::Object(fields) => {
            let is_own = fields.get("source").is_some_and(|source| source == "key:sender");
            fields.retain(|name, _| match name.as_str() {
                "unknown" | "stale" | "ackgate-original-message-id" => false,
                "idempotency_key" => !is_own,
                _ => true,
            });
            fields.values_mut().for_each(without_echoes);
        }
        _ => {}
    }
}

#[tokio::test]
async fn every_route_and_every_amqp_input_is_tried_with_every_kind_of_key() {
    let endpoint = Endpoint::with_body(429, SECRET).await;
    let scene = Scene::new(&endpoint.url).await;
    let Scene { world, gateway, secret_ids, .. } = &scene;
    assert!(gateway.get("/stats").await.json["subscriptions"].to_string().contains(SECRET));
    let statuses = async || {
        let messages =
            futures_util::future::join_all(secret_ids.iter().map(|id| gateway.message(id))).await;
        Vec::from_iter(
            messages
                .iter()
                .map(|it| (it["status"].clone(), it["deliveries"].as_array().unwrap().len())),
        )
    };
    let before = statuses().await;
    let forbidden = secret_ids.iter().flat_map(|id| [id.clone(), id.replace('-', "")]);
    let forbidden = Vec::from_iter(forbidden.chain([SECRET.to_owned()]));

    scene.send_by_amqp().await;

    let requests = scene.requests().await;
    assert!(requests.len() > 80);
    for (key, kind) in scene.keys.iter().zip(OUTSIDERS) {
        for (method, path, body) in &requests {
            let request =
                crate::support::client().request(method.clone(), format!("{}{path}", gateway.url));
            let mut answer = Answer::to(request.bearer_auth(key).json(body)).await;
            without_echoes(&mut answer.json);
            let shown = if answer.json.is_null() { answer.text } else { answer.json.to_string() };
            let shown = format!("{:?}{shown}", answer.headers);
            let leak = forbidden.iter().find(|text| shown.contains(*text));
            assert!(answer.status < 500 && leak.is_none(), "{kind}: {method} {path}: {shown}");
        }
    }
    assert_eq!(statuses().await, before);
    assert!(world.drain("read.dead").await.iter().all(|each| each.data != PAYLOAD.as_bytes()));
}

#[tokio::test]
async fn a_cursor_does_not_show_the_unreadable_message_at_which_a_page_ends() {
    let world = World::new().await;
    let (key, settings) = make_key("shop --publish #").await;
    let mut gateway = world.gateway(&settings).await;
    gateway.use_key(&key);
    let own = gateway.send("a").await;
    world.sql("SELECT ackgate.enqueue('a', '1', delay_seconds => 3600) FROM generate_series(1, 10001)").await;

    let first = gateway.get("/messages").await.ok();

    let cursor = first["next_cursor"].as_str().unwrap();
    assert_eq!(first["messages"], json!([]));
    let shown = format!("ackgate.events WHERE strpos('{cursor}', right(id::text, 12)) > 0");
    assert_eq!(world.count(&shown).await, 0);
    let second = gateway.get(&format!("/messages?cursor={cursor}")).await.ok();
    assert_eq!(second["messages"][0]["message_id"], own);
}

#[tokio::test]
async fn a_guessed_payload_under_a_known_id_does_not_open_the_rest_of_the_message() {
    let world = World::new().await;
    let settings = "[subscriptions.theirs]\ntopics = ['user.*']\n";
    let gateway = world.gateway(&format!("{}{settings}", crate::PULLED)).await;
    let id = gateway
        .post_raw("/topics/user.a?correlation_id=s3cret&wait=published", &[], "{}")
        .await
        .id();

    for (exchange, routing_key) in [("", "orders"), ("ackgate.work.orders", "user.a")] {
        world.publish(exchange, routing_key, Some(&id), b"{}").await;
    }

    assert!(gateway.pull(2).await.iter().all(|each| each["message_id"] != id));
    assert_eq!(gateway.message(&id).await["deliveries"].as_array().unwrap().len(), 1);
}

#[tokio::test]
async fn the_default_exchange_leads_to_none_of_the_gateways_own_queues() {
    let world = World::new().await;
    let gateway = world.gateway(&format!("other_exchanges = ['']\n{}", crate::PULLED)).await;

    let answer = gateway.post("/topics/ackgate.rejected.orders?exchange=", json!(1)).await;

    assert_eq!(answer.problem(422, "invalid")["field"], "routing_key");
    let enqueue = sqlx::query("SELECT ackgate.enqueue('ackgate.receipts', '1', exchange => '')");
    let error = enqueue.execute(&mut world.db().await).await.unwrap_err();
    assert!(error.to_string().contains("own queues"), "{error}");
}
