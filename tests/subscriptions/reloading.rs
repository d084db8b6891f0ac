//! Applying the settings while the gateway runs.

use std::{
    collections::BTreeSet,
    os::unix::fs::symlink,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::Mutex;
use reqwest::Method;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    ORDERS, PULLED,
    support::{Answer, Consumer, Endpoint, Launch, Mode, PUSH_SECRET, Reply, World, until},
};

fn keys(keys: &[&str]) -> String {
    let hashes = Vec::from_iter(keys.iter().map(|key| hex::encode(Sha256::digest(key))));
    format!("[keys.shop]\nsha256 = {hashes:?}\npublish = ['#']\n")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_subscription_a_push_url_and_a_key_change_under_load_on_two_instances() {
    let world = World::new().await;
    let old = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    let new = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    let first = old.settings.clone() + &keys(&["old"]);
    let gateways = [world.gateway(&first).await, world.gateway(&first).await];
    let (key, is_done, sent) = (Mutex::new("old"), AtomicBool::new(false), Mutex::new(Vec::new()));
    let send = async |which: usize, key: &str| {
        let request = gateways[which].request(Method::POST, "/topics/order.a").bearer_auth(key);
        Answer::to(request.body("1")).await
    };
    let load = async |which| {
        while !is_done.load(Relaxed) {
            let key = *key.lock();
            let id = send(which, key).await.id();
            sent.lock().push(id);
        }
    };
    let apply = async |settings: String| {
        for gateway in &gateways {
            let count = sent.lock().len();
            until("more are sent", async || sent.lock().len() > count + 100).await;
            gateway.reload(&settings).await;
        }
        sent.lock().len()
    };
    let change = async {
        apply(old.settings.clone() + &keys(&["old", "new"])).await;
        *key.lock() = "new";
        apply(new.settings.clone() + &keys(&["old", "new"])).await;
        let last = format!("{}{ORDERS}{}", new.settings, keys(&["new"]));
        let added_after = apply(last.clone()).await;
        apply(last).await;
        is_done.store(true, Relaxed);
        added_after
    };

    let ((), (), added_after) = tokio::join!(load(0), load(1), change);

    let sent = sent.into_inner();
    world.until_count("ackgate.messages WHERE status = 'consumed'", sent.len()).await;
    let mut pushed =
        Vec::from_iter([&old, &new].into_iter().flat_map(Consumer::attempts).map(|each| each.id));
    pushed.sort();
    assert!(pushed.iter().eq(BTreeSet::from_iter(&sent)));
    assert!(!old.attempts().iter().any(|each| sent[added_after..].contains(&each.id)));
    world.until_outbox_is_empty().await;
    let queued = world.drain_ids("orders").await;
    assert!(sent[added_after..].iter().all(|id| queued.contains(id)));
    send(1, "old").await.problem(401, "unauthorized");
}

#[tokio::test]
async fn a_new_subscription_is_read_only_once_its_queue_is_there() {
    let world = World::new().await;
    let gateway = world.gateway("").await;
    let mut consumers = Vec::new();

    for name in ["a", "b", "c", "d"] {
        consumers.push(Consumer::named(name, Mode::Push, |_| Reply::Succeed).await);
        gateway.reload(&String::from_iter(consumers.iter().map(|each| &*each.settings))).await;
        gateway.until_status(&gateway.send("order.a").await, "consumed").await;
    }

    assert!(!gateway.log().contains("NOT_FOUND"));
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_says_why_until_it_is_mended() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    gateway.until_status(&gateway.send("order.a").await, "published").await;
    let added = "[subscriptions.added]\ntopics = ['#']\n";
    for (settings, cause) in [
        (format!("{added}{PULLED}leese = '1s'"), "ackgate.toml:6: subscriptions.orders.leese"),
        (format!("exchange = 'other'\n{added}"), "exchange: cannot change"),
        (format!("{added}{PULLED}ordered = true"), "subscriptions.orders.ordered"),
        (
            format!("{added}[webhooks.a]\nprovider = 'github'\nsecret_file = 'hunter2'"),
            "webhooks.a.secret_file",
        ),
    ] {
        gateway.hang_up_with(&settings);

        let says_why = |stats: &Value| {
            stats["settings_error"].as_str().is_some_and(|error| error.contains(cause))
        };
        let stats = gateway.until_stats(says_why).await;
        assert_eq!(stats["subscriptions"].as_array().unwrap().len(), 1);
        assert_eq!(gateway.metric("job_ok{job=\"settings\"}").await, Some(0.0));
        gateway.until_logged(cause).await;
    }
    assert!(!gateway.log().contains("hunter2"));

    gateway.reload(&format!("max_payload = '2B'\n{added}{PULLED}")).await;

    gateway
        .until_stats(|stats| {
            stats["settings_error"].is_null() && stats["subscriptions"][1].is_object()
        })
        .await;
    gateway.post_raw("/topics/order.a", &[], "123").await.problem(413, "too_large");
}

#[tokio::test]
async fn a_reload_cannot_open_a_gateway_that_started_with_keys() {
    let gateway = World::new().await.gateway(&keys(&["only"])).await;

    gateway.hang_up_with("");

    gateway.until_logged("keys: the last one").await;
    gateway.get("/messages").await.problem(401, "unauthorized");
}

#[tokio::test]
async fn watching_follows_a_swapped_symlink_to_new_settings_and_new_secrets() {
    let (world, mount) = (World::new().await, tempfile::tempdir().unwrap());
    let (seen, mut tokens) = tokio::sync::mpsc::unbounded_channel();
    let endpoint = Endpoint::new(move |_, headers| {
        seen.send(headers["x-token"].clone()).unwrap();
        async { 204 }
    })
    .await;
    let settings = format!(
        "{ORDERS}mode = 'push'\nurl = '{}'\nsecret_file = 'secret'\nheaders_file = {{ X-Token = 'token' }}\n",
        endpoint.url
    );
    // As the kubelet updates a ConfigMap or a Secret.
    let swap = |version: &str, settings: &str, token: &str| {
        let folder = mount.path().join(version);
        std::fs::create_dir(&folder).unwrap();
        for (name, text) in [("ackgate.toml", settings), ("secret", PUSH_SECRET), ("token", token)]
        {
            std::fs::write(folder.join(name), format!("\u{feff}{text}\r\n")).unwrap();
            let _ = symlink(format!("..data/{name}"), mount.path().join(name));
        }
        symlink(version, mount.path().join("..new")).unwrap();
        std::fs::rename(mount.path().join("..new"), mount.path().join("..data")).unwrap();
    };
    swap("..1", &settings, "one");
    let path = mount.path().join("ackgate.toml").display().to_string();
    let gateway =
        world.launch("").env("ACKGATE_CONFIG", path).env("ACKGATE_WATCH", "1").connected().await;
    gateway.send("order.a").await;
    assert_eq!(tokens.recv().await.unwrap(), "one");

    swap("..2", &settings, "two");

    until("the new token is sent", async || {
        gateway.send("order.a").await;
        tokens.recv().await.unwrap() == "two"
    })
    .await;

    swap("..3", &(settings + &ORDERS.replace("orders", "added")), "two");

    gateway.until_stats(|stats| stats["subscriptions"][0]["name"] == json!("added")).await;
}

#[tokio::test]
async fn an_offline_check_needs_no_server_and_no_secret_but_the_full_one_needs_both() {
    let settings = "[webhooks.a]\nprovider = 'github'\nsecret_env = 'UNSET'\n";
    let world = World::new().await;
    drop(world.gateway("").await);

    Launch::new(settings).output(&["check", "--offline"]).await;

    assert!(
        Launch::new("retention = 1")
            .error(&["check", "--offline"])
            .await
            .contains("ackgate.toml:1")
    );
    let output = world.launch(settings).run(&["check"]).await;
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stdout).contains("UNSET is not set")
    );
    let from_file = settings.replace("secret_env", "secret_file");
    world.launch(&from_file).file("UNSET", "s3cret\n").output(&["check"]).await;
}

#[tokio::test]
async fn a_file_that_is_empty_or_still_being_written_changes_nothing() {
    use std::io::Write;
    let webhook = "[webhooks.a]\nprovider = 'github'\nsecret_env = 'PUSH_SECRET'\n";
    let world = World::new().await;
    let gateway =
        world.launch(&format!("{ORDERS}{webhook}")).env("ACKGATE_WATCH", "1").connected().await;
    let path = gateway.folder.path().join("ackgate.toml");
    let until_refused = async |cause: &str| {
        gateway.until_stats(|stats| stats["settings_error"].to_string().contains(cause)).await;
        gateway.post_raw("/webhooks/a", &[], "{}").await.problem(401, "bad_signature");
    };

    for (n, is_made_anew) in [false, true].into_iter().enumerate() {
        std::fs::write(&path, "# Generated; do not edit.\n").unwrap();
        until_refused("is empty").await;
        if is_made_anew {
            std::fs::remove_file(&path).unwrap();
        }
        let mut file = std::fs::File::create(&path).unwrap();
        file.write_all(ORDERS.as_bytes()).unwrap();
        until_refused("still being written").await;
        assert_eq!(gateway.log().matches("reloaded the settings").count(), n);

        file.write_all(webhook.as_bytes()).unwrap();
        drop(file);

        until("it is applied", async || gateway.log().matches("reloaded the settings").count() > n)
            .await;
    }
}

#[tokio::test]
async fn nothing_is_published_to_a_new_subscription_before_it_is_declared() {
    let world = World::new().await;
    let proxy = crate::support::Proxy::to(&world.amqp_url).await;
    let gateway = world.launch(ORDERS).env("AMQP_URL", &proxy.url).connected().await;
    // The first connection is for publishing, and the second for the topology.
    proxy.hold_connection(1);
    gateway.reload(&format!("{ORDERS}{}", ORDERS.replace("orders", "late"))).await;

    let id = gateway.send("order.a").await;

    until("its copy has been tried, or the gateway has connected anew", async || {
        world.count("ackgate.outbox WHERE subscription = 'late' AND setbacks > 0").await == 1
            || gateway.log().matches("connected to the broker").count() > 1
    })
    .await;
    proxy.heal();
    world.until_outbox_is_empty().await;
    assert!(world.drain_ids("late").await.contains(&id));
    assert!(!gateway.log().contains("NOT_FOUND"));
}
