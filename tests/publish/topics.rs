//! The gateway's idea of which patterns a routing key matches is the broker's.

#[allow(dead_code)]
#[path = "../../src/model/topic.rs"]
mod topic;

use std::collections::BTreeSet;

use proptest::{prelude::*, strategy::ValueTree, test_runner::TestRunner};

use crate::support::World;

fn dotted(words: &'static [&str], count: usize, runner: &mut TestRunner) -> BTreeSet<String> {
    let text =
        prop::collection::vec(prop::sample::select(words), 0..6).prop_map(|words| words.join("."));
    prop::collection::vec(text, count).new_tree(runner).unwrap().current().into_iter().collect()
}

#[tokio::test]
async fn random_patterns_match_the_keys_that_the_broker_routes_to_them() {
    let world = World::new().await;
    let mut runner = TestRunner::deterministic();
    let patterns = dotted(&["a", "b+", "*", "#", "#", ""], 120, &mut runner);
    let keys = dotted(&["a", "a", "b+", "b+", "bb", ""], 250, &mut runner);
    let channel = world.channel().await;
    for pattern in &patterns {
        let queue = format!("for {pattern}");
        let durable = lapin::options::QueueDeclareOptions::durable();
        channel.queue_declare(queue.as_str().into(), durable, Default::default()).await.unwrap();
        let bind = channel.queue_bind(
            queue.into(),
            "amq.topic".into(),
            pattern.as_str().into(),
            Default::default(),
            Default::default(),
        );
        bind.await.unwrap();
    }

    for key in &keys {
        let publish = channel.basic_publish(
            "amq.topic".into(),
            key.as_str().into(),
            Default::default(),
            b"",
            Default::default(),
        );
        publish.await.unwrap().await.unwrap();
    }

    let mut db = world.db().await;
    for pattern in &patterns {
        let routed = world.drain(&format!("for {pattern}")).await;
        let routed: BTreeSet<_> = routed.iter().map(|each| each.routing_key.as_str()).collect();
        let matched: BTreeSet<_> =
            keys.iter().map(String::as_str).filter(|key| topic::matches(pattern, key)).collect();
        assert_eq!(matched, routed, "{pattern:?}");
        let in_postgres = "SELECT key FROM unnest($1) AS key WHERE key <> '' AND '.' || key ~ $2";
        let query = sqlx::query_scalar::<_, String>(in_postgres).bind(Vec::from_iter(&keys));
        let found = query.bind(topic::regex(pattern)).fetch_all(&mut db).await.unwrap();
        assert!(found.iter().eq(routed.iter().filter(|key| !key.is_empty())), "{pattern:?}");
    }
}
