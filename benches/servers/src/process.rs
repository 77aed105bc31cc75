//! Child processes: their CPU affinity, CPU time and shutdown.

use std::{
    ffi::OsStr,
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    process::{Child, Command, Stdio},
    sync::LazyLock,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    process::{Pid, Signal, kill_process},
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};
use tempfile::{NamedTempFile, TempDir};

const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);

/// The first two cores that this process could use when it started.
static CORES: LazyLock<[usize; 2]> = LazyLock::new(|| {
    let allowed = sched_getaffinity(None).expect("a process can read its own affinity");
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    [(); 2].map(|()| cores.next().expect("the socket benchmarks need two cores"))
});

#[derive(Clone, Copy)]
pub enum Core {
    /// For the load and the origin.
    Load,
    /// For the server under test.
    Measured,
    /// Not pinned, for a benchmark that does not measure time.
    Any,
}

impl Core {
    pub fn create_command(self, program: impl AsRef<OsStr>) -> Command {
        if let Self::Any = self {
            return Command::new(program);
        }
        let mut command = Command::new("taskset");
        command.arg("--cpu-list").arg(CORES[self as usize].to_string()).arg(program);
        command
    }

    pub fn pin_this_thread(self) {
        let mut set = CpuSet::new();
        set.set(CORES[self as usize]);
        sched_setaffinity(None, &set).expect("a thread can narrow its own affinity");
    }
}

/// A server on a loopback port. Dropping it stops it and removes its directory.
pub struct Server {
    pub address: SocketAddr,
    child: Child,
    /// Its standard error, which is shown only if the benchmark fails.
    log: NamedTempFile,
    _directory: TempDir,
}

impl Server {
    /// Runs the command that `command` builds from a free address and an empty directory, and
    /// waits until it listens.
    pub fn start(command: impl FnOnce(SocketAddr, &TempDir) -> Command) -> Self {
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap();
        let directory = tempfile::tempdir().expect("a temporary directory can be made");
        let mut command = command(address, &directory);
        let log = NamedTempFile::new().expect("a temporary file can be made");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.reopen().unwrap());
        let child = command.spawn();
        let child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
        let mut server = Self { address, child, log, _directory: directory };

        let start = Instant::now();
        while TcpStream::connect(address).is_err() {
            assert!(server.child.try_wait().unwrap().is_none(), "{command:?} ended");
            assert!(start.elapsed() < STARTUP_TIMEOUT, "{command:?} does not listen");
            thread::sleep(Duration::from_millis(20));
        }
        server
    }

    /// Runs `load`, which returns how many requests it made. Returns thousands for each second
    /// that the server and its child processes spent on a processor meanwhile.
    pub fn measure_rate(&self, load: impl FnOnce() -> u64) -> f64 {
        measure_process_rate(self.child.id(), true, load)
    }

    /// Whether the kernel holds a connection or request bytes that the server has not yet read.
    pub fn has_unread_input(&self) -> bool {
        let sockets = procfs::net::tcp().expect("/proc/net/tcp is readable");
        sockets.iter().any(|socket| socket.local_address == self.address && socket.rx_queue > 0)
    }
}

/// As [`Server::measure_rate`], for this process without its children.
pub fn measure_own_rate(load: impl FnOnce() -> u64) -> f64 {
    measure_process_rate(std::process::id(), false, load)
}

fn measure_process_rate(id: u32, includes_children: bool, load: impl FnOnce() -> u64) -> f64 {
    let before = get_cpu_time(id.cast_signed(), includes_children);
    let request_count = load();
    request_count as f64
        / (get_cpu_time(id.cast_signed(), includes_children) - before).as_secs_f64()
        / 1000.0
}

fn get_cpu_time(id: i32, includes_children: bool) -> Duration {
    let processes = (procfs::process::all_processes().expect("/proc is readable").flatten())
        .filter(|process| {
            process
                .stat()
                .is_ok_and(|stat| stat.pid == id || (includes_children && stat.ppid == id))
        });
    // `schedstat` counts nanoseconds, where `stat` counts ticks of 10 ms. It leaves out threads
    // that have ended, but these processes end none while they are busy.
    let threads = processes.flat_map(|process| process.tasks()).flatten().flatten();
    let time = threads.flat_map(|thread| thread.schedstat()).map(|stat| stat.sum_exec_runtime);
    Duration::from_nanos(time.sum())
}

impl Drop for Server {
    fn drop(&mut self) {
        if thread::panicking() {
            eprint!("{}", fs::read_to_string(&self.log).unwrap_or_default());
        }
        // An id that has been waited for may belong to another process by now.
        if let Ok(None) = self.child.try_wait() {
            // SIGTERM, so that nginx and Varnish stop their own workers.
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
            let _ = self.child.wait();
        }
    }
}
