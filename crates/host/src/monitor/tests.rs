//! The monitor, on real processes and sockets, with a sampler whose figures the test sets.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixListener,
    path::Path,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex},
    time::Duration,
};

use vramscope_gpu::{Card, Sampler};
use vramscope_protocol::{
    MIB,
    device::Device,
    event::EventKind,
    ledger::{Reading, Share},
    wire::{PROTOCOL, Reply, Request, Status},
};

use super::Monitor;

const UUID: &str = "GPU-0";
/// In use on the device by nobody whom the sampler lists.
const HIDDEN_BYTES: u64 = 3 * MIB;

/// Each process's bytes.
type Figures = Arc<Mutex<BTreeMap<u32, u64>>>;

struct OneCard(Figures, [Card; 1]);

impl Sampler for OneCard {
    fn read_memory(&mut self) {
        let figures = self.0.lock().unwrap();
        let used_bytes = Some(figures.values().sum::<u64>() + HIDDEN_BYTES);
        self.1[0].device = Device { uuid: UUID.into(), used_bytes, ..Device::default() };
        self.1[0].usage = figures.iter().map(|(pid, bytes)| (*pid, Some(*bytes))).collect();
    }

    fn read_what_is_due(&mut self) {
        self.read_memory();
    }
    fn driver_version(&self) -> Option<String> {
        None
    }
    fn cards(&self) -> &[Card] {
        &self.1
    }
    fn may_use_gpu(&self, _: u32) -> bool {
        true
    }
}

fn monitor_of(figures: &Figures, directory: &Path) -> Monitor {
    let directory = directory.to_owned();
    Monitor::new(Ok(Box::new(OneCard(figures.clone(), [Card::default()]))), Box::new(move || vec![directory.clone()]))
}

/// It ends when its input is closed, so also with the test.
fn idle_child() -> Child {
    Command::new("cat").stdin(Stdio::piped()).spawn().unwrap()
}

/// Gives this process a socket that answers as a probe does, but for readings while `reading` is `None`.
fn listen_as_probe(directory: &Path, reading: Option<Reading>) {
    let listener = UnixListener::bind(directory.join("1-1.sock")).unwrap();
    std::thread::spawn(move || {
        let stream = listener.accept().unwrap().0;
        for line in BufReader::new(&stream).lines().map_while(Result::ok) {
            let reply = match (serde_json::from_str(&line).unwrap(), &reading) {
                (Request::Read { .. }, Some(reading)) => Reply::Readings(vec![reading.clone()], None),
                (Request::Read { .. }, None) => continue,
                _ => Reply::Status(Status { protocol: PROTOCOL, ..Status::default() }),
            };
            let _ = writeln!(&stream, "{}", serde_json::to_string(&reply).unwrap());
        }
    });
}

fn private_folder() -> tempfile::TempDir {
    tempfile::Builder::new().permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700)).tempdir().unwrap()
}

#[test]
fn as_processes_come_grow_and_end_each_sample_lists_the_living_and_adds_up() {
    let (figures, folder) = (Figures::default(), private_folder());
    let mut monitor = monitor_of(&figures, folder.path());
    let mut random = fastrand::Rng::with_seed(1);
    let mut children: Vec<Child> = Vec::new();
    for _ in 0..100 {
        let mut ended = Vec::new();
        if random.bool() || children.is_empty() {
            children.push(idle_child());
        } else {
            let mut child = children.swap_remove(random.usize(..children.len()));
            child.wait().unwrap();
            ended.push(child.id());
        }
        *figures.lock().unwrap() = children.iter().map(|child| (child.id(), random.u64(1..99) * MIB)).collect();
        let sample = monitor.sample(Duration::ZERO);
        let listed: BTreeMap<_, _> = sample.state.processes.iter().map(|one| (one.pid, one.known_bytes())).collect();
        assert_eq!(listed, *figures.lock().unwrap());
        assert_eq!(sample.state.devices[0].unattributed_bytes, Some(HIDDEN_BYTES));
        let exits = sample.events.iter().filter(|event| event.what == EventKind::Exit);
        assert_eq!(exits.map(|event| event.process.pid).collect::<Vec<_>>(), ended);
    }
}

#[test]
fn a_probes_reading_splits_the_total_of_the_process_that_owns_its_socket() {
    let (figures, folder) = (Figures::default(), private_folder());
    figures.lock().unwrap().insert(std::process::id(), 100);
    let shares = vec![Share { in_use_bytes: 10, cached_bytes: 20, ..Share::default() }];
    listen_as_probe(
        folder.path(),
        Some(Reading { uuid: UUID.into(), shares, unclaimed_bytes: Some(5), ..Reading::default() }),
    );
    let sample = monitor_of(&figures, folder.path()).sample(Duration::from_secs(30));
    let ledger = &sample.state.processes[0].memory[0];
    assert_eq!([ledger.in_use_bytes, ledger.cached_bytes, ledger.context_bytes], [10, 20, 65].map(Some));
}

#[test]
fn a_probe_that_gives_no_reading_leaves_its_rows_unknown_and_its_total_current() {
    let (figures, folder) = (Figures::default(), private_folder());
    listen_as_probe(folder.path(), None);
    let mut monitor = monitor_of(&figures, folder.path());
    for total in [100, 200] {
        figures.lock().unwrap().insert(std::process::id(), total);
        let process = monitor.sample(Duration::from_millis(20)).state.processes.remove(0);
        assert_eq!(
            (process.attached, process.memory[0].total_bytes, process.memory[0].in_use_bytes),
            (true, Some(total), None)
        );
    }
}
