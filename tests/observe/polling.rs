//! Reads share statements, and have connections of their own.

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    PULLED,
    support::{World, socket, until},
};

#[tokio::test]
async fn reads_that_hang_hold_up_no_write_and_no_status() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let mut locker = world.db().await;
    sqlx::raw_sql("BEGIN; LOCK ackgate.audit").execute(&mut locker).await.unwrap();
    let hanging =
        "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    let read_on = async |_| loop {
        gateway.get("/audit").await;
    };

    let others = async {
        until("reads hang", async || world.count(hanging).await >= 3).await;
        let id = gateway.send("order.a").await;
        gateway.consume_next(&id).await;
        assert_eq!(gateway.message(&id).await["status"], "consumed");
        // A session outlasts its caller's deadline for a moment, and retention also waits for the lock.
        assert!(world.count(hanging).await < 9);
    };
    tokio::select! {
        () = others => {}
        _ = join_all((0..40).map(read_on)) => unreachable!(),
    }
}

#[tokio::test]
async fn callers_that_ask_at_once_share_a_statement_and_each_gets_its_own_message() {
    const CALLERS: usize = 200;
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let mut ids = gateway.send_many(&["order.a"], CALLERS).await;
    ids[1] = uuid::Uuid::nil().to_string();
    ids[3] = ids[2].clone();
    world.sql(
        "CREATE TABLE reads (at timestamptz);
        ALTER FUNCTION ackgate.message_status RENAME TO plain_status;
        CREATE FUNCTION ackgate.message_status(text, text[]) RETURNS text LANGUAGE sql AS
            'INSERT INTO reads VALUES (statement_timestamp()) RETURNING ackgate.plain_status($1, $2)'",
    ).await;
    let mut locker = world.db().await;
    sqlx::raw_sql("BEGIN; LOCK reads").execute(&mut locker).await.unwrap();

    let mut callers = Vec::new();
    for id in &ids {
        let request = format!("GET /messages/{id} HTTP/1.1\r\nconnection: close\r\n\r\n");
        callers.push(socket::connect(&gateway, &request).await);
    }
    // Connections are accepted in order, so the others have been by now.
    socket::answer(socket::connect(&gateway, "GET /healthz HTTP/1.0\r\n\r\n").await).await;
    drop(locker);

    let mut answers = join_all(callers.into_iter().map(socket::answer)).await;
    assert!(answers.remove(1).starts_with("HTTP/1.1 404"));
    ids.remove(1);
    assert!(answers.iter().zip(&ids).all(|(answer, id)| answer.contains(id)));
    let statements = world.count("(SELECT DISTINCT at FROM reads) AS statements").await;
    assert!((1..CALLERS / 4).contains(&statements), "{statements}");
}

#[tokio::test]
async fn a_list_of_messages_with_long_histories_comes_in_short_pages_that_leave_none_out() {
    let world = World::new().await;
    let gateway = world.gateway(PULLED).await;
    let mut ids = gateway.send_many(&["order.a"], 30).await;
    let failure = json!({"attempt": 1, "at": "2030-01-01T00:00:00Z", "error": "x".repeat(2000)});
    let history = json!({"failures": vec![failure; 100]});
    world.sql(&format!("UPDATE ackgate.deliveries SET history = '{history}'")).await;

    let mut path = "/messages".to_owned();
    loop {
        let page = gateway.get(&path).await.ok();
        let messages = page["messages"].as_array().unwrap();
        assert!(messages.len() < 15);
        messages.iter().for_each(|message| assert_eq!(message["message_id"], ids.pop().unwrap()));
        let Some(cursor) = page["next_cursor"].as_str() else { break };
        path = format!("/messages?cursor={cursor}");
    }

    assert!(ids.is_empty());
}
