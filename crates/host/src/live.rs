//! The host's state as the monitor's samples build it, with the records that say what changed. The server and the
//! recorders keep one.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use vramscope_analysis::stream::host_state::HostState;
use vramscope_protocol::{
    owner::Owners,
    problem::{Problem, Result},
    process_id::ProcessId,
    record::Record,
};

use crate::{monitor::Sample, target::Target};

/// Ten samples a second: a change reaches a viewer within two of them.
pub const PERIOD: Duration = Duration::from_millis(100);
/// How long a sample waits for probes. A busy program yields the GIL within 5 ms.
pub const SAMPLE_TIMEOUT: Duration = Duration::from_millis(40);
/// While nothing changes, an empty change is sent this often, so that viewers know that time passes.
const HEARTBEAT_SECONDS: f64 = 1.0;

#[derive(Default)]
pub struct Live {
    pub host_state: HostState,
    sockets: BTreeMap<ProcessId, PathBuf>,
    /// For the metrics, which must not wait for a probe.
    pub owners: BTreeMap<ProcessId, Arc<Owners>>,
}

impl Live {
    /// Takes a sample in, and returns the records that say what changed.
    pub fn advance(&mut self, sample: Sample) -> Vec<Record> {
        let change = self.host_state.diff(&sample.state);
        let is_news = !change.is_empty() || (change.time - self.host_state.time).abs() >= HEARTBEAT_SECONDS;
        let events = sample.events.into_iter().map(Record::Event);
        let records: Vec<_> =
            is_news.then_some(Record::Change(change)).into_iter().chain(events).chain(sample.last_peaks).collect();
        for record in records.iter().cloned() {
            self.host_state.apply(record);
        }
        self.sockets = sample.sockets;
        self.owners = sample.owners;
        records
    }

    pub fn target(&self, id: ProcessId) -> Result<Target> {
        let missing = || {
            Problem::not_found(format!(
                "There is no process {id}. The process may have exited. List the processes again."
            ))
        };
        let process = self.host_state.processes.get(&id).ok_or_else(missing)?.clone();
        Ok(Target { process, socket: self.sockets.get(&id).cloned(), devices: self.host_state.devices.clone() })
    }
}
