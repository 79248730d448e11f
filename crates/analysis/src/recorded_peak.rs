//! What a recording shows of each process's peak on each GPU.
//!
//! Samples miss a short peak, so they give only a lower bound. An allocator's high-water mark gives an upper bound, and
//! where it rose during the recording, the peak itself. Memory outside allocators is only sampled.

use std::collections::{BTreeMap, BTreeSet};

use vramscope_protocol::{
    ledger::{HighWater, Ledger},
    process_id::ProcessId,
    record::Record,
};

use crate::stream::host_state::HostState;

#[derive(Default)]
pub struct Peak {
    pub least_bytes: u64,
    mark: Option<HighWater>,
    /// Outside allocators: at the last sample, and the most.
    unclaimed_bytes: (u64, u64),
    /// The process was on the GPU before the recording, so its first mark may be from an earlier peak.
    is_older: bool,
    has_last_mark: bool,
}

impl Peak {
    fn note_mark(&mut self, mark: HighWater) {
        let has_risen = self.mark.map_or(!self.is_older, |last| mark.least_bytes > last.least_bytes);
        if has_risen {
            self.least_bytes = self.least_bytes.max(mark.least_bytes.saturating_add(self.unclaimed_bytes.0));
        }
        self.mark = Some(mark);
    }

    fn note(&mut self, ledger: &Ledger) {
        if let Some(bytes) = ledger.unclaimed_bytes {
            self.unclaimed_bytes = (bytes, bytes.max(self.unclaimed_bytes.1));
        }
        let live_bytes = ledger.in_use_bytes.map_or(0, |bytes| bytes.saturating_add(self.unclaimed_bytes.0));
        self.least_bytes = self.least_bytes.max(live_bytes);
        ledger.high_water.into_iter().for_each(|mark| self.note_mark(mark));
    }

    /// `is_still_there` says that the process outlasted the recording. One that was killed may have had a last peak unseen.
    fn most_bytes(&self, is_still_there: bool) -> Option<u64> {
        let most = self.mark.filter(|_| is_still_there || self.has_last_mark)?.most_bytes?;
        Some(most.saturating_add(self.unclaimed_bytes.1).max(self.least_bytes))
    }
}

#[derive(Default)]
pub struct Peaks {
    by_place: BTreeMap<(ProcessId, String), Peak>,
    /// Those that had GPU memory at the first sample.
    older: Option<BTreeSet<ProcessId>>,
}

impl Peaks {
    /// Applies the record to `state`, and follows it.
    pub fn apply(&mut self, state: &mut HostState, record: Record) {
        if let Record::LastPeaks { process, marks } = &record {
            for (uuid, mark) in marks {
                let peak = self.by_place.entry((*process, uuid.clone())).or_default();
                peak.note_mark(*mark);
                peak.has_last_mark = true;
            }
        }
        let is_sample = record.time().is_some();
        state.apply(record);
        if !is_sample {
            return;
        }
        let on_gpu = || state.processes.values().filter(|process| !process.memory.is_empty());
        let older = self.older.get_or_insert_with(|| on_gpu().map(|process| process.id).collect());
        for (process, ledger) in on_gpu().flat_map(|process| process.memory.iter().map(|one| (process.id, one))) {
            let new = || Peak { is_older: older.contains(&process), ..Peak::default() };
            self.by_place.entry((process, ledger.uuid.clone())).or_insert_with(new).note(ledger);
        }
    }

    /// The lower and the upper bound for each process and GPU that is wanted, at the end of the recording.
    pub fn bounds(&self, end: &HostState, is_wanted: impl Fn(ProcessId, &str) -> bool) -> Vec<(u64, Option<u64>)> {
        let wanted = self.by_place.iter().filter(|((process, uuid), _)| is_wanted(*process, uuid));
        wanted.map(|((id, _), peak)| (peak.least_bytes, peak.most_bytes(end.processes.contains_key(id)))).collect()
    }
}
