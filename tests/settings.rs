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
        format!("\u{feff}{}", include_str!("../ackgate.example.toml").replace('\n', "\r\n"));
    let world = World::new().await;

    let gateway = world.gateway(&settings).await;

    gateway.until_status(&gateway.send("order.created").await, "published").await;
}
