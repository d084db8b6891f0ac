//! A wrong setting stops the start with its file, line and name.

use crate::support::{Launch, World};

pub async fn refusal(settings: &str) -> String {
    let launch = Launch::new(settings).env("DATABASE_URL", "unused").env("AMQP_URL", "unused");
    launch.error(&["serve"]).await
}

#[tokio::test]
async fn a_mistake_is_reported_with_its_line_and_name() {
    let top_level = [
        ("\nretension = '7d'", "2: retension"),
        ("retention = 'a week'", "1: retention"),
        ("max_payload = '1GiB'", "1: max_payload"),
        ("exchange = ''", "1: exchange"),
        ("\n\nexchange = events", "3: "),
        ("\n[subscriptions.a]", "2: subscriptions.a.topics"),
        ("[subscriptions.'a b']\ntopics = ['#']", "1: subscriptions.a b"),
        ("[subscriptions.a]\ntopics = ['order*']", "2: subscriptions.a.topics"),
        ("[keys.a]\nsha256 = ['ak_hunter2']", "2: keys.a.sha256"),
        ("[keys.a]\nsha256 = []\nsubscriptions = ['nobody']", "3: keys.a.subscriptions"),
        (
            "[webhooks.a]\nprovider = 'stripe'\nsecret_env = 'whsec_hunter2'",
            "3: webhooks.a.secret_env",
        ),
        ("[webhooks.a]\nprovider = 'paypal'", "2: webhooks.a.provider"),
    ];
    for (settings, place) in top_level {
        let error = refusal(settings).await;
        assert!(
            error.contains(&format!("ackgate.toml:{place}")) && !error.contains("hunter2"),
            "{error}"
        );
    }
    let in_a_subscription = [
        "mode = 'poll'",
        "lease = '5s'",
        "max_priority = 5",
        "retry = ['soon']",
        "exchange = 'unlisted'",
        "queue = 'amq.mine'",
        "delivery_limit = 0",
        "ordered = true",
        "on_dead = 'skip'",
        "secret = 'hunter2'",
    ];
    for line in in_a_subscription {
        let error = refusal(&format!("[subscriptions.a]\ntopics = ['#']\n{line}")).await;
        let name = line.split(' ').next().unwrap();
        assert!(error.contains(&format!("ackgate.toml:3: subscriptions.a.{name}")), "{error}");
        assert!(!error.contains("hunter2"));
    }
}

#[tokio::test]
async fn the_example_works_as_a_windows_editor_saves_it() {
    let settings =
        format!("\u{feff}{}", include_str!("../../ackgate.example.toml").replace('\n', "\r\n"));
    let world = World::new().await;

    let gateway = world.gateway(&settings).await;

    gateway.until_status(&gateway.send("order.created").await, "published").await;
}

#[tokio::test]
async fn a_start_with_an_empty_file_cannot_shorten_retention() {
    let world = crate::support::World::new().await;
    drop(world.gateway("retention = '90d'").await);

    let error = world.launch("").error(&["serve"]).await;

    assert!(error.contains("would shorten `retention`"), "{error}");
    world.gateway("retention = '7d'").await;
}

#[tokio::test]
async fn the_settings_may_come_through_a_pipe() {
    let (world, folder) = (crate::support::World::new().await, tempfile::tempdir().unwrap());
    let pipe = folder.path().join("settings").display().to_string();
    crate::support::Program::new("mkfifo", &[&pipe]).output().await;
    let launch = world.launch("").env("ACKGATE_CONFIG", &pipe).env("ACKGATE_WATCH", "1");
    std::thread::spawn(|| std::fs::write(pipe, crate::ORDERS).unwrap());

    let gateway = launch.connected().await;

    gateway.until_status(&gateway.send("order.a").await, "published").await;
}
