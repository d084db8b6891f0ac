//! Connection URLs as providers print them. No option that matters is ignored.

use reqwest::Method;
use serde_json::json;
use url::Url;

use crate::{
    ORDERS,
    support::{Launch, Server, World},
};

fn host(url: &Url) -> String {
    format!("127.0.0.1:{}", url.port().unwrap())
}

#[tokio::test]
async fn an_option_that_asks_for_security_or_another_server_is_honoured_or_refused_by_name() {
    let world = World::new().await;
    let with = |variable: &str, url: &Url, options: &str| {
        world.launch("").env(variable, format!("{url}?{options}"))
    };
    for (options, words) in [
        ("ssl=true", "does not support TLS"),
        ("sslmode=no-verify", "does not support TLS"),
        ("sslrootcert=system", "does not support TLS"),
        ("channel_binding=require", "channel_binding"),
        ("gssencmode=require", "gssencmode"),
        ("require_auth=scram-sha-256", "require_auth"),
        ("sslcrl=/revoked.pem", "sslcrl"),
        ("target_session_attrs=standby", "target_session_attrs"),
        ("service=shop", "service"),
    ] {
        let error = with("DATABASE_URL", &world.database_url, options).error(&["migrate"]).await;
        assert!(error.contains(words), "{options}: {error}");
    }
    let error = world.launch("").env("PGCHANNELBINDING", "require").error(&["migrate"]).await;
    assert!(error.contains("channel_binding"), "{error}");
    for options in
        ["ssl=true", "verify=verify_peer", "server_name_indication=other", "password=of-the-key"]
    {
        let error = with("AMQP_URL", &world.amqp_url, options).error(&["serve"]).await;
        assert!(
            error.contains(&format!("option {}", options.split('=').next().unwrap())),
            "{error}"
        );
    }

    let harmless = "pgbouncer=true&connect_timeout=10&supa=base-pooler.x&channel_binding=prefer";
    let url = world.database_url.as_str().replace("postgres://", "postgresql+psycopg://");
    world
        .launch("")
        .env("DATABASE_URL", format!("\"{url}?{harmless}\"\n"))
        .output(&["migrate"])
        .await;
}

#[tokio::test]
async fn of_several_hosts_the_primary_is_found_and_followed() {
    let world = World::on(Server::start("postgres"), Server::shared_rabbitmq()).await;
    let standby = Server::start_with("postgres", &[("PRIMARY", world.postgres.url.as_str())]);
    let on = |hosts: String| {
        world.launch(ORDERS).env(
            "DATABASE_URL",
            world.database_url.as_str().replace(&host(&world.postgres.url), &hosts),
        )
    };
    let only_standby = format!("{}?target_session_attrs=read-write", standby.url);
    let error = world.launch("").env("DATABASE_URL", only_standby).error(&["migrate"]).await;
    assert!(error.contains("asks for the primary"), "{error}");
    let gateway =
        on(format!("{},{}", host(&standby.url), host(&world.postgres.url))).connected().await;
    world.set_synchronous_standbys("*").await;
    world
        .until_count("pg_stat_replication WHERE sync_state = 'sync' AND replay_lsn = sent_lsn", 1)
        .await;
    gateway.send("order.created").await;

    world.postgres.command("kill").await;
    World { postgres: standby.clone(), ..world.clone() }.as_admin("SELECT pg_promote()").await;

    crate::support::until("it is ready again", async || gateway.get("/readyz").await.status == 200)
        .await;
}

#[tokio::test]
async fn a_password_works_or_the_error_says_what_to_escape() {
    let world = World::new().await;
    let user = &world.name;
    world.as_admin(&format!("CREATE ROLE {user} LOGIN SUPERUSER")).await;
    let with_password = async |password: &str, written: &str| {
        world.as_admin(&format!("ALTER ROLE {user} PASSWORD '{password}'")).await;
        world.manage(Method::PUT, "users/VHOST", json!({"password": password, "tags": ""})).await;
        world
            .manage(
                Method::PUT,
                "permissions/VHOST/VHOST",
                json!({"configure": ".*", "write": ".*", "read": ".*"}),
            )
            .await;
        let url = |scheme, server| format!("{scheme}://{user}:{written}@{}/{user}", host(server));
        (url("postgres", &world.database_url), url("amqp", &world.amqp_url))
    };
    for (password, written) in
        [("a,b@c:d+e=f!$&*é[", "a,b@c:d+e=f!$&*é["), ("x/y?z#%41", "x%2Fy%3Fz%23%2541")]
    {
        let (database, amqp) = with_password(password, written).await;
        Launch::new("").env("DATABASE_URL", database).env("AMQP_URL", amqp).connected().await;
    }
    for password in ["hunter/2", "123/hunter", "hunter?2", "hunter#2", "hunter%41", "hunter%ff"] {
        let (database, amqp) = with_password(password, password).await;
        for (variable, url) in [("DATABASE_URL", database), ("AMQP_URL", amqp)] {
            let output = world.launch("").env(variable, url).run(&["check"]).await;
            let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(said.contains("%25") && !said.contains("hunter"), "{password}: {said}");
        }
    }
}

#[tokio::test]
async fn both_servers_take_a_client_certificate() {
    let [postgres, rabbitmq] =
        ["postgres", "rabbitmq"].map(|kind| Server::start_with(kind, &[("TLS", "mutual")]));
    let with_certificate = |server: &Server, certificate: &str, key: &str| {
        let authority = server.url.query_pairs().last().unwrap().1;
        let file = |name| authority.replace("ca.pem", name);
        format!("{}&{certificate}={}&{key}={}", server.url, file("client.pem"), file("client.key"))
    };
    let launch = |database: &str, amqp: &str| {
        Launch::new(ORDERS).env("DATABASE_URL", database).env("AMQP_URL", amqp)
    };
    let database = with_certificate(&postgres, "sslcert", "sslkey");
    let amqp = with_certificate(&rabbitmq, "certfile", "keyfile");
    assert!(launch(postgres.url.as_str(), &amqp).error(&["serve"]).await.contains("certificate"));
    launch(&database, rabbitmq.url.as_str())
        .listening()
        .await
        .until_logged("no link to the broker")
        .await;

    let gateway = launch(&database, &amqp).connected().await;

    gateway.until_status(&gateway.send("order.created").await, "published").await;
}
