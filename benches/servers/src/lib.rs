//! Starts the proxies that the benchmarks compare. Each forwards to `origin`.

mod process;

use std::{
    env,
    fs::{self, Permissions},
    net::SocketAddr,
    os::unix::fs::PermissionsExt,
};

pub use self::process::{Core, Server, measure_own_rate};

/// Starts the crate's example proxy.
pub fn start_proxy(core: Core, origin: SocketAddr, arguments: &[&str]) -> Server {
    let program = env::var_os("PROXY").expect("PROXY must name the example proxy's executable");
    Server::start(|address, _| {
        let mut command = core.create_command(program);
        command.args(["--listen", &address.to_string(), "--upstream", &format!("http://{origin}")]);
        command.args(arguments);
        command
    })
}

/// Starts nginx with `directives` in its `http` block.
pub fn start_nginx(core: Core, origin: SocketAddr, directives: &str) -> Server {
    Server::start(|address, directory| {
        let config = include_str!("../nginx.conf")
            .replace("{origin}", &origin.to_string())
            .replace("{listen}", &address.to_string())
            .replace("{directives}", directives);
        fs::write(directory.path().join("nginx.conf"), config).unwrap();
        // Started by root, nginx runs its worker as another user.
        fs::set_permissions(directory, Permissions::from_mode(0o755)).unwrap();
        let mut command = core.create_command("nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(directory.path());
        command
    })
}

/// Starts Varnish with the runtime `parameters`, and `subroutines` before its built-in VCL.
pub fn start_varnish(
    core: Core,
    origin: SocketAddr,
    parameters: &[&str],
    subroutines: &str,
) -> Server {
    // One pool, with an idle thread for each connection. With the default queue limit of 20,
    // Varnish drops connections that arrive while it is still creating those threads.
    let threads = ["thread_pools=1", "thread_pool_min=300", "thread_queue_limit=1000"];
    Server::start(|address, directory| {
        let vcl_path = directory.path().join("default.vcl");
        let backend = format!("backend origin {{ .host = \"{origin}\"; }}");
        fs::write(&vcl_path, format!("vcl 4.1;\n{backend}\n{subroutines}\n")).unwrap();
        let mut command = core.create_command("varnishd");
        command.args(["-j", "none", "-F", "-T", "none", "-s", "malloc,64m"]);
        command.args(["-a", &address.to_string(), "-f"]).arg(vcl_path);
        command.arg("-n").arg(directory.path());
        command.args(threads.iter().chain(parameters).flat_map(|&parameter| ["-p", parameter]));
        command
    })
}
