//! Servers under load on loopback: each on one core, with its load and its origin on another.

mod clients;
mod load;

use std::{net::SocketAddr, time::Duration};

use harness::{Bench, Entry, Goal, Role, TableRun};
use servers::{Core, Server, measure_own_rate, start_nginx, start_proxy, start_varnish};
use sockets::HOT_BODY;
use tower::layer::util::Identity;

use self::load::Keys;

const UNIT: &str = "Thousands of requests for each CPU second of the server, from 256 callers";
const NGINX_CONFIG: &str = include_str!("../../../config/nginx.conf");

/// Starts this package's `server` program.
fn start_own_server(core: Core, arguments: &[&str]) -> Server {
    let program = std::env::current_exe().unwrap().with_file_name("server");
    Server::start(|address, _| {
        let mut command = core.create_command(program);
        command.args(arguments).args(["--port", &address.port().to_string()]);
        command
    })
}

fn main() {
    Core::Load.pin_this_thread();
    Bench::main(|bench| {
        bench.add_table("Proxies on one hot key", UNIT, Duration::from_secs(2), add_proxy_rows);
        bench.add_table(
            "Apps with and without the layer",
            UNIT,
            Duration::from_secs(1),
            add_app_rows,
        );
        let unit = "Thousands of requests for each CPU second of the client, from 256 callers";
        bench.add_table(
            "Clients with and without the layer",
            unit,
            Duration::from_secs(1),
            add_client_rows,
        );
    });
}

fn add_proxy_rows(table: &mut TableRun<'_>) {
    table.add_row("Fresh for 1 s, 50 ms origin", Goal::AtLeast(2.0), || {
        let cache_control = "max-age=1, stale-while-revalidate=60";
        let origin = Origin {
            arguments: &["origin", "--sleep-ms", "50", "--cache-control", cache_control],
            calls_each_second: (1, 10),
        };
        vec![
            origin.create_entry("proxy", Role::Subject, |origin| {
                start_proxy(Core::Measured, origin, &["--cache"])
            }),
            origin.create_entry("Varnish", Role::Reference, |origin| {
                start_varnish(Core::Measured, origin, &[], "")
            }),
            origin.create_entry("nginx", Role::Reference, |origin| {
                start_nginx(Core::Measured, origin, NGINX_CONFIG)
            }),
            create_hyper_entry(),
        ]
    });
    table.add_row("No reuse, 2 ms origin", Goal::AtLeast(6.0), || {
        let origin =
            Origin { arguments: &["origin", "--sleep-ms", "2"], calls_each_second: (10, 600) };
        // Varnish shares only what it may keep. Without grace it serves nothing older than that.
        let short_ttl = &["default_ttl=0.001", "default_grace=0"];
        vec![
            origin.create_entry("proxy", Role::Subject, |origin| {
                start_proxy(Core::Measured, origin, &[])
            }),
            origin.create_entry("Varnish", Role::Reference, |origin| {
                start_varnish(Core::Measured, origin, short_ttl, "")
            }),
        ]
    });
}

struct Origin<'a> {
    arguments: &'a [&'a str],
    /// Fewer calls show a proxy that reuses too much, and more one that shares too little.
    calls_each_second: (u64, u64),
}

impl Origin<'_> {
    /// A proxy with an origin of its own.
    fn create_entry(
        &self,
        name: &'static str,
        role: Role,
        proxy: impl Fn(SocketAddr) -> Server,
    ) -> Entry {
        let origin = start_own_server(Core::Load, self.arguments);
        let proxy = proxy(origin.address);
        let (min_calls, max_calls) = self.calls_each_second;
        Entry::new(name, role, move |time| {
            let before = load::fetch_call_count(&origin);
            let rate = measure_hot_key(&proxy, time);
            let calls = (load::fetch_call_count(&origin) - before).div_ceil(time.as_secs().max(1));
            assert!((min_calls..=max_calls).contains(&calls), "{name} made {calls} calls a second");
            rate
        })
    }
}

fn create_hyper_entry() -> Entry {
    let server = start_own_server(Core::Measured, &["hyper"]);
    Entry::new("hyper alone", Role::Context, move |time| measure_hot_key(&server, time))
}

fn measure_hot_key(server: &Server, time: Duration) -> f64 {
    assert_eq!(load::fetch_body(server.address, "/hot"), HOT_BODY);
    server.measure_rate(|| {
        let (requests, bytes) = load::run_wrk(server.address, "/hot", Keys::One, time);
        assert!(bytes > requests * HOT_BODY.len() as u64, "the responses were truncated");
        requests
    })
}

fn add_app_rows(table: &mut TableRun<'_>) {
    for (handler, work, share) in [("empty handler", "0", 0.95), ("50 µs of work", "50", 0.98)] {
        let goal = Goal::AtLeast(share);
        table.add_row(&format!("axum, every key different, {handler}"), goal, || {
            create_entry_pair(&["axum", "--work-us", work], |server, _, time| {
                assert_eq!(load::fetch_body(server.address, "/items/7"), "7");
                let (before, mut requests) = (load::fetch_call_count(server), 0);
                let rate = server.measure_rate(|| {
                    (requests, _) = load::run_wrk(server.address, "/items/", Keys::Distinct, time);
                    requests
                });
                assert!(load::fetch_call_count(server) - before >= requests, "requests shared");
                rate
            })
        });
        table.add_row(&format!("tonic, every key different, {handler}"), goal, || {
            create_entry_pair(&["tonic", "--work-us", work], |server, _, time| {
                measure_grpc(server, Keys::Distinct, false, time)
            })
        });
    }
    table.add_row("tonic, one key, 50 µs of work and 2 ms of waiting", Goal::Rate, || {
        create_entry_pair(
            &["tonic", "--work-us", "50", "--sleep-ms", "2"],
            |server, has_layer, time| measure_grpc(server, Keys::One, has_layer, time),
        )
    });
}

fn add_client_rows(table: &mut TableRun<'_>) {
    type RunClient = fn(SocketAddr, bool, Duration) -> u64;
    let rows: [(_, _, RunClient); 2] = [
        ("hyper", "axum", clients::run_hyper_client),
        ("tonic", "tonic", clients::run_tonic_client),
    ];
    for (name, server_kind, run_client) in rows {
        table.add_row(&format!("{name}, every key different"), Goal::AtLeast(0.95), || {
            let create_entry = |name, role, has_layer| {
                let server = start_own_server(Core::Measured, &[server_kind]);
                Entry::new(name, role, move |time| {
                    let server = &server;
                    measure_own_rate(|| run_client(server.address, has_layer, time))
                })
            };
            vec![
                create_entry("with the layer", Role::Subject, true),
                create_entry("without", Role::Reference, false),
            ]
        });
    }
}

/// The same app with the layer and without. `sample` is told which it has.
fn create_entry_pair(arguments: &[&str], sample: fn(&Server, bool, Duration) -> f64) -> Vec<Entry> {
    let with = start_own_server(Core::Measured, &[arguments, &["--coalesce"]].concat());
    let without = start_own_server(Core::Measured, arguments);
    vec![
        Entry::new("with the layer", Role::Subject, move |time| sample(&with, true, time)),
        Entry::new("without", Role::Reference, move |time| sample(&without, false, time)),
    ]
}

fn measure_grpc(server: &Server, keys: Keys, must_share: bool, time: Duration) -> f64 {
    server.measure_rate(|| {
        let (requests, calls) = load::send_grpc_calls(server.address, keys, time, Identity::new());
        let is_expected = if must_share { calls < requests / 4 } else { calls == requests };
        assert!(is_expected, "{calls} calls served {requests} requests");
        requests
    })
}
