//! W3C trace context is handed on as the standard asks.

use crate::{PULLED, support::World};

const IDS: &str = "0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

#[tokio::test]
async fn a_traceparent_of_a_later_version_is_kept() {
    let gateway = World::new().await.gateway(PULLED).await;

    for (parent, is_kept) in [
        (format!("01-{IDS}"), true),
        (format!("cc-{IDS}-more"), true),
        (format!("00-{IDS}-more"), false),
        (format!("ff-{IDS}"), false),
    ] {
        gateway.post_raw("/topics/order.a", &[("traceparent", &parent)], "1").await.id();

        let headers = gateway.pull(1).await[0]["headers"].take();
        assert_eq!(headers["traceparent"].as_str(), is_kept.then_some(&*parent));
    }
}

#[tokio::test]
async fn a_long_tracestate_loses_its_long_entries_first_and_then_its_last() {
    let gateway = World::new().await.gateway(PULLED).await;
    let entry = |name: &str, bytes: usize| format!("{name}={}", "x".repeat(bytes - 2));
    let short = ["a", "b", "c", "d", "e", "f"].map(|name| entry(name, 99));
    let (parent, first) = (format!("00-{IDS}"), format!("{}, {}", short[0], entry("z", 129)));
    let headers =
        [("traceparent", &*parent), ("tracestate", &first), ("tracestate", &short[1..].join(","))];

    gateway.post_raw("/topics/order.a", &headers, "1").await.id();

    assert_eq!(gateway.pull(1).await[0]["headers"]["tracestate"], short[..5].join(","));
}
