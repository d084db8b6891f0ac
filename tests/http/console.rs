//! The console, in a real browser. The steps and their checks are in `scripts/console`.
//! `CONSOLE_SCREENSHOTS=FOLDER` keeps a picture of each view, wide and narrow.

use serde_json::json;

use crate::{
    ORDERED, PULLED,
    http::access::make_key,
    support::{Consumer, Endpoint, Mode, Program, Proxy, Reply, Running, World},
};

fn browse(script: &str, url: &str, key: &str) -> Running {
    let node = Program::new("node", &[&format!("tests/scripts/console/{script}.mjs")]);
    node.env("ACKGATE_URL", url.trim_end_matches('/')).env("ACKGATE_KEY", key).start()
}

/// Plays each fault that the script asks for, until the script has finished.
async fn play_faults(mut browser: Running, mut play: impl AsyncFnMut(&str)) {
    loop {
        match &*browser.line().await {
            "finished" => return,
            fault => play(fault).await,
        }
        browser.tell("done").await;
    }
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn dead_letters_are_grouped_and_exactly_those_that_were_shown_are_changed() {
    let (key, settings) = make_key("on-call --operator --publish # --subscription orders").await;
    let gateway = World::new().await.gateway(&format!("{PULLED}{settings}")).await;
    let policy = gateway.get("/console").await.headers["content-security-policy"].clone();
    assert!(policy.to_str().unwrap().starts_with("default-src 'none'"));

    assert_eq!(browse("dead-letters", &gateway.url, &key).line().await, "finished");
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn the_keyboard_reaches_everything_and_the_focus_and_the_place_stay() {
    let gateway = World::new().await.gateway(PULLED).await;

    assert_eq!(browse("keyboard", &gateway.url, "").line().await, "finished");
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn every_view_and_call_works_and_no_markup_runs() {
    let gateway = World::new().await.gateway(ORDERED).await;
    let browser = browse("operating", &gateway.url, "");

    play_faults(browser, async |fault| match fault {
        "break the settings" => gateway.hang_up_with("'<b>not a setting</b>' = 1"),
        "add a subscription" => {
            gateway.reload(&format!("{ORDERED}{}", PULLED.replace("orders", "late"))).await
        }
        unknown => panic!("{unknown}"),
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn a_stalled_push_a_broker_outage_a_hang_and_a_restart_are_each_shown() {
    let world = World::new().await;
    let pushed = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    pushed.set_away(true);
    let broker = Proxy::to(&world.amqp_url).await;
    let start = || world.launch(&pushed.settings).env("AMQP_URL", &broker.url).connected();
    let mut gateway = start().await;
    let front = Proxy::to(&gateway.url.parse().unwrap()).await;
    let browser = browse("outages", front.url.as_str(), "");

    play_faults(browser, async |fault| match fault {
        "cut the broker off" => broker.cut(),
        "let the broker back" => broker.heal(),
        "freeze the gateway" => gateway.freeze(),
        "restart the gateway" => {
            gateway = start().await;
            front.lead_to(&gateway.url.parse().unwrap());
        }
        unknown => panic!("{unknown}"),
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn a_team_sees_its_own_and_the_catalog_and_is_offered_nothing_that_would_be_refused() {
    let (team, a) = make_key("shop --operate ord*").await;
    let (admin, b) = make_key("admin --publish # --subscription * --manage * --subscribe #").await;
    let schema = "[schemas.order]\ntopics = ['order.*']\nfile = 'order.json'";
    let settings = format!("{PULLED}{}{schema}{a}{b}", PULLED.replace("orders", "other"));
    let world = World::new().await;
    let mut gateway = world.launch(&settings).file("order.json", "{}").connected().await;
    gateway.use_key(&admin);
    let filter = json!({"headers.<img src=x onerror=\"window.ran=1\">": "a customer"});
    gateway
        .put("preview", json!({"mode": "pull", "topics": ["#"], "where": filter}))
        .await
        .created();
    gateway.send("order.a").await;
    gateway.give_up_on_next("orders", "our error").await;
    gateway.give_up_on_next("other", "their error").await;

    assert_eq!(browse("team", &gateway.url, &team).line().await, "finished");
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn a_group_has_one_cause_and_no_subscription_hides_another() {
    let answer_with_the_payload = async |attempt: crate::support::Attempt, _| {
        serde_json::from_slice(&attempt.payload).unwrap()
    };
    let endpoint = Endpoint::new(answer_with_the_payload).await;
    let settings = format!(
        "{ORDERED}[subscriptions.partner]\ntopics = ['push']\nmode = 'push'\nretry = []\n\
        url = '{}'\nsecret_env = 'PUSH_SECRET'",
        endpoint.url
    );
    let gateway = World::new().await.gateway(&settings).await;

    assert_eq!(browse("groups", &gateway.url, "").line().await, "finished");
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn a_dialog_says_what_happens_and_what_cannot_and_reports_to_the_end() {
    let queue = "[subscriptions.shipping]\ntopics = ['order.shipped']\nreceipts = true\n";
    let world = World::new().await;
    let postgres = Proxy::to(&world.database_url).await;
    let launch = world.launch(&format!("{PULLED}{queue}")).env("DATABASE_URL", &postgres.url);
    let gateway = launch.connected().await;
    let browser = browse("dialogs", &gateway.url, "");

    play_faults(browser, async |fault| match fault {
        "cut Postgres off" => postgres.cut(),
        "let Postgres back" => postgres.heal(),
        unknown => panic!("{unknown}"),
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn a_search_keeps_its_rows_fits_the_window_and_says_what_the_key_may_not_read() {
    let (key, a) = make_key("on-call --operator --publish # --subscription orders").await;
    let (monitor, b) = make_key("prometheus --monitor").await;
    let (sender, c) = make_key("checkout --publish order.#").await;
    let gateway = World::new().await.gateway(&format!("{PULLED}{a}{b}{c}")).await;
    let node = Program::new("node", &["tests/scripts/console/searching.mjs", &monitor, &sender]);
    let node = node.env("ACKGATE_URL", gateway.url.trim_end_matches('/')).env("ACKGATE_KEY", key);

    assert_eq!(node.start().line().await, "finished");
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn two_instances_show_the_same_times_and_one_acts_on_the_others_count() {
    let world = World::new().await;
    let pushed = Consumer::new(Mode::Push, |_| Reply::Succeed).await;
    pushed.set_away(true);
    let settings = format!("{}{PULLED}", pushed.settings);
    let mut gateways = vec![world.gateway(&settings).await, world.gateway(&settings).await];
    let front = Proxy::to(&gateways[0].url.parse().unwrap()).await;
    let browser = browse("instances", front.url.as_str(), "");

    play_faults(browser, async |fault| {
        match fault {
            "go to the other instance" => gateways.reverse(),
            "restart both" => {
                gateways.clear();
                gateways = vec![world.gateway(&settings).await, world.gateway(&settings).await];
            }
            "mend the endpoint" => pushed.set_away(false),
            unknown => panic!("{unknown}"),
        }
        front.lead_to(&gateways[0].url.parse().unwrap());
        // The browser would otherwise keep its connections to the first instance.
        front.cut();
        front.heal();
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Node and Chromium: run scripts/test"]
async fn a_text_or_a_figure_says_what_it_leaves_out() {
    let settings = format!("{ORDERED}{}", ORDERED.replace("orders", "other"));
    let gateway = World::new().await.gateway(&settings).await;

    assert_eq!(browse("limits", &gateway.url, "").line().await, "finished");
}
