//! The thread that takes the live state into history. Of the servers that share a file, the one with its lock writes.

use std::{collections::BTreeSet, fs::File, thread, time::Duration};

use anyhow::{Context, Result};
use vramscope_analysis::stream::host_state::HostState;
use vramscope_protocol::{
    Time,
    event::Event,
    process_id::ProcessId,
    timeline::{Point, Subject, Timeline},
};

use super::{
    History, is_damage,
    write::{Batch, Writer},
};

/// A killed server loses at most this much.
const PERIOD: Duration = Duration::from_secs(2);
/// After a failure, such as a full disk.
const RETRY: Duration = Duration::from_secs(10);
/// Every timeline gets a point this often, so that one which never moves is not lost with its old points.
const RESTATED_SECONDS: f64 = 1800.0;

const MAX_UNWRITTEN: usize = 10_000;

pub struct Recorder {
    history: History,
    limit_bytes: u64,
    lock: Option<File>,
    writer: Option<Writer>,
    /// Up to when the host's state has been written, and when all of it last was.
    saved: Time,
    restated: Time,
    /// The events of a batch that could not be written.
    unwritten: Vec<Event>,
    /// As of the last batch. The exit of a process that was down to nothing adds no point, and must be written too.
    living: BTreeSet<ProcessId>,
}

impl Recorder {
    fn new(history: History, limit_bytes: u64) -> Self {
        let (unwritten, living) = Default::default();
        Self { history, limit_bytes, lock: None, writer: None, saved: 0.0, restated: 0.0, unwritten, living }
    }

    /// `take` is to call what it is given with the host's state and the events since its last call. `tell` hears why history
    /// is not being written, and when it is again.
    pub fn start(
        history: History,
        limit_bytes: u64,
        take: impl Fn(&mut dyn FnMut(&HostState, Vec<Event>)) + Send + 'static,
        tell: impl Fn(Option<String>) + Send + 'static,
    ) {
        vramscope_system::survive_file_size_limit();
        let mut recorder = Self::new(history, limit_bytes);
        thread::spawn(move || {
            loop {
                let fault = recorder.turn(&take).err().map(|error| {
                    format!("History is not being written to {}: {error:#}.", recorder.history.path.display())
                });
                let pause = if fault.is_some() { RETRY } else { PERIOD };
                tell(fault);
                thread::sleep(pause);
            }
        });
    }

    fn turn(&mut self, take: &impl Fn(&mut dyn FnMut(&HostState, Vec<Event>))) -> Result<()> {
        if self.lock.is_none() {
            self.history
                .path
                .parent()
                .map(vramscope_system::datadir::make)
                .transpose()
                .context("its directory cannot be created")?;
            let file = File::create(self.history.beside(".lock"))?;
            self.lock = file.try_lock().is_ok().then_some(file);
        }
        if self.lock.is_none() {
            take(&mut |host_state, _| self.saved = host_state.time);
            return Ok(());
        }
        match self.write(take) {
            Err(error) if is_damage(&error) => {
                self.writer = None;
                let aside = self.history.set_aside()?;
                tracing::warn!(
                    "History was damaged ({error}). The file was renamed to {}, and a new file was started.",
                    aside.display()
                );
                self.write(take)
            }
            outcome => outcome,
        }
    }

    fn write(&mut self, take: &impl Fn(&mut dyn FnMut(&HostState, Vec<Event>))) -> Result<()> {
        // Someone may have removed the file, to make room.
        self.writer.take_if(|_| !self.history.path.exists());
        if self.writer.is_none() {
            self.writer = Some(Writer::open(&self.history, self.limit_bytes)?);
            self.restated = 0.0;
        }
        let mut batch = Batch::default();
        take(&mut |host_state, events| {
            // A clock that was set back.
            self.saved = if self.saved > host_state.time { host_state.time - RETRY.as_secs_f64() } else { self.saved };
            batch = Batch { events, ..self.news(host_state) };
        });
        batch.events.splice(..0, self.unwritten.drain(..).take(MAX_UNWRITTEN));
        let written = self.writer.iter_mut().try_for_each(|writer| writer.write(&batch));
        written.inspect_err(|_| self.unwritten = std::mem::take(&mut batch.events))?;
        self.saved = batch.time;
        self.living = batch.processes.iter().map(|process| process.id).collect();
        if self.is_due_for_restating(batch.time) {
            self.restated = batch.time;
        }
        Ok(())
    }

    fn is_due_for_restating(&self, time: Time) -> bool {
        (time - self.restated).abs() >= RESTATED_SECONDS
    }

    fn news(&self, host_state: &HostState) -> Batch {
        let new = |(subject, timeline): (&Subject, &Timeline)| {
            let mut points = timeline.0[timeline.0.partition_point(|point| point.time <= self.saved)..].to_vec();
            if self.is_due_for_restating(host_state.time)
                && subject.process.is_none_or(|id| host_state.processes.contains_key(&id))
            {
                points.extend(timeline.0.last().map(|last| Point { time: host_state.time.max(last.time), ..*last }));
            }
            (!points.is_empty()).then_some((*subject, points))
        };
        let points: Vec<_> = host_state.timelines.iter().filter_map(new).collect();
        let has_news = |id| self.living.contains(&id) || points.iter().any(|(subject, _)| subject.process == Some(id));
        let gone = host_state.exited.iter().filter(|process| has_news(process.id)).cloned().collect();
        Batch {
            time: host_state.time,
            processes: host_state.processes.values().cloned().collect(),
            gone,
            points,
            events: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::{
        process::Process,
        record::{Record, State},
    };

    use super::*;

    #[test]
    fn a_process_that_was_last_written_with_no_memory_is_still_marked_as_gone() {
        let folder = tempfile::tempdir().unwrap();
        let history = History::new(Some(folder.path()));
        let (mut recorder, mut host_state) = (Recorder::new(history.clone(), u64::MAX), HostState::default());
        let dying = Process { id: ProcessId { pid: 7, start: 1 }, pid: 7, host_bytes: Some(0), ..Process::default() };
        for (time, processes) in [(1000.0, vec![dying]), (1002.0, Vec::new())] {
            host_state.apply(Record::State(State { time, devices: Vec::new(), processes }));
            recorder.turn(&|write| write(&host_state, Vec::new())).unwrap();
        }
        let past = history.past_processes(None, 0.0, 2000.0).unwrap();
        assert_eq!(past.iter().map(|one| (one.process.pid, one.last_seen)).collect::<Vec<_>>(), [(7, 1002.0)]);
    }
}
