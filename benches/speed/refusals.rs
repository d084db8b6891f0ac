//! The gateway's processor time for bodies that it refuses, beside valid ones of the same size.

use std::{io::Write, time::Duration};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};

use crate::{
    consuming::pulled,
    load,
    processes::processor_time,
    report::Sample,
    support::{Gateway, World, inputs::batch_of_wide_headers},
};

const REPEATS: u32 = 3;
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const FUZZED_BYTES: usize = 1_000_000;
const FUZZED: [(&str, &str); 3] = [
    (
        "/events/batch",
        r#"[{"routing_key":"order.a","priority":1,"headers":{"g":1,"h":[{"a":""},0]},"payload":[[],"\u00e9",1]},0]"#,
    ),
    ("/cloudevents", r#"{"a":1,"specversion":"1.0","id":"1","source":"s","data":[{"a":1},0]}"#),
    ("/subscriptions/orders/nack", r#"{"attempt":[{"a":1},0],"error":"\n","retry":1}"#),
];

/// Up to the broker's confirm, if the body is taken. Also gives the status.
async fn cost(world: &World, gateway: &Gateway, path: &str, body: Vec<u8>) -> (Duration, u16) {
    let encoding = if body.starts_with(&GZIP_MAGIC) { "gzip" } else { "identity" };
    let (body, before, mut status) = (Bytes::from(body), processor_time(gateway.pid()), 0);
    for _ in 0..REPEATS {
        status =
            gateway.post_raw(path, &[("content-encoding", encoding)], body.clone()).await.status;
        if status == 202 {
            world.until_outbox_is_empty().await;
        }
    }
    ((processor_time(gateway.pid()) - before) / REPEATS, status)
}

fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

/// Events of this payload, to about so many bytes.
fn batch(payload: &str, bytes: usize) -> String {
    let event = format!(r#"{{"routing_key":"order.a","payload":{payload}}}"#);
    format!("[{}]", vec![&*event; bytes / (event.len() + 1)].join(","))
}

/// Puts the fault as late in the batch as it can be.
fn with_last_field(batch: &str, field: &str) -> Vec<u8> {
    format!("{},{field}}}]", &batch[..batch.len() - 2]).into()
}

pub async fn measure(world: &World) -> Sample {
    let gateway = world.gateway(&pulled()).await;
    let cost = async |path, body| cost(world, &gateway, path, body).await;
    let plain = batch(&load::payload(8300), 8_300_000);
    let dense = batch(&format!("[{}0]", "0,".repeat(500_000)), 8_300_000);
    let (wide, empty) = (batch_of_wide_headers(1000), gzip(b""));
    // Four empty blocks with the fixed code take five bytes.
    let blocks =
        [&empty[..10], &[0x02, 0x08, 0x20, 0x80, 0x00].repeat(1_600_000), &empty[10..]].concat();
    println!("| Refused body | ms | A valid one like it | Ratio |\n|---|---|---|---|");
    for (name, refused, valid) in [
        ("Empty gzip members", empty.repeat(400_000), gzip(plain.as_bytes())),
        ("Empty gzip blocks", blocks, gzip(plain.as_bytes())),
        ("A gzip bomb", gzip(&vec![b' '; 1 << 20]).repeat(8000), gzip(plain.as_bytes())),
        (
            "A fault in the last event",
            with_last_field(&plain, r#""priority":11"#),
            plain.clone().into(),
        ),
        (
            "The same after payloads of numbers",
            with_last_field(&dense, r#""a":1"#),
            dense.clone().into(),
        ),
        (
            "The same after headers of objects",
            with_last_field(&wide, r#""a":1"#),
            wide.clone().into(),
        ),
        ("No end", dense[..dense.len() - 1].into(), dense.clone().into()),
    ] {
        let ((refused, status), (valid, taken)) =
            (cost("/events/batch", refused).await, cost("/events/batch", valid).await);
        assert!((400..500).contains(&status) && taken == 202, "{name}: {status}, {taken}");
        let (refused, valid) = (refused.as_secs_f64() * 1e3, valid.as_secs_f64() * 1e3);
        println!("| {name} | {refused:.0} | {valid:.0} | {:.2} |", refused / valid);
    }

    let mut worst = (Duration::ZERO, String::new());
    for (path, sample) in FUZZED {
        let cuts = Vec::from_iter(
            sample.match_indices(['[', ']', '{', '}', ',', ':']).map(|(at, _)| at + 1),
        );
        for (start, end) in (1..=4).flat_map(|count| cuts.iter().zip(&cuts[count..])) {
            let stretch = &sample[*start..*end];
            let body = [
                &sample[..*start],
                &stretch.repeat(FUZZED_BYTES / stretch.len()),
                &sample[*start..],
            ]
            .concat();
            let (time, status) = cost(path, body.into()).await;
            assert!((400..500).contains(&status), "{status} for {stretch}");
            worst = worst.max((time, format!("`{stretch}` on {path}")));
        }
    }
    let (of_text, text_status) =
        cost("/events/batch", batch(&load::payload(2000), FUZZED_BYTES).into()).await;
    let (of_numbers, status) =
        cost("/events/batch", batch(&format!("[{}0]", "0,".repeat(1000)), FUZZED_BYTES).into())
            .await;
    assert_eq!((text_status, status), (202, 202));
    println!(
        "\nOf the samples with a stretch repeated to 1 MB, {} costs most, with {:.1?}.",
        worst.1, worst.0
    );
    println!(
        "A valid batch of that size costs {of_text:.1?} with text, and {of_numbers:.1?} with numbers.\n"
    );
    Sample { peak_mb: Some(gateway.peak_memory_mb()), ..Sample::default() }
}
