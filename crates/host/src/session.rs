//! The monitor's standing connection to one probe: what it has asked, and the last answers.

use std::{
    io::{self, ErrorKind},
    path::PathBuf,
    time::{Duration, Instant},
};

use vramscope_analysis::ledger::{join_ledger, join_nearest};
use vramscope_protocol::{
    event::Event,
    finding::Finding,
    ledger::{Ledger, Reading},
    process_id::ProcessId,
    wire::{Reply, Request, Status, Total},
};

use crate::{
    link::{Link, MAX_ROUTINE_BYTES},
    owner_feed::OwnerFeed,
};

pub struct ProbeSession {
    pub link: Link,
    pub socket: PathBuf,
    /// `None` until the probe has answered.
    pub status: Option<Status>,
    /// Since when each answer is owed.
    status_asked: Option<Instant>,
    read_asked: Option<Instant>,
    /// NVML's figures when the pending reading, and the last one, were asked for.
    asked_totals: Vec<Total>,
    read_totals: Vec<Total>,
    pub readings: Option<Vec<Reading>>,
    pub owners: OwnerFeed,
    /// The first reading, which waits until the probe is known to speak this protocol.
    held_request: Option<Request>,
    refusal: Option<String>,
    pub is_fresh: bool,
    /// The last reading has other amounts from the driver than the one before.
    pub has_moved: bool,
}

impl ProbeSession {
    pub fn new(link: Link, socket: PathBuf) -> Self {
        Self {
            link,
            socket,
            status: None,
            status_asked: Option::default(),
            read_asked: Option::default(),
            asked_totals: Vec::default(),
            read_totals: Vec::default(),
            readings: Option::default(),
            owners: OwnerFeed::default(),
            held_request: None,
            refusal: Option::default(),
            is_fresh: false,
            has_moved: false,
        }
    }

    /// With no `totals`, it asks only for the status.
    pub fn ask(
        &mut self,
        totals: Option<Vec<Total>>,
        leaks: Vec<Finding>,
        is_recording: bool,
        offers_room: bool,
    ) -> io::Result<()> {
        let now = Instant::now();
        self.is_fresh = false;
        if self.link.mismatch().is_some() {
            return Ok(());
        }
        if let Some(totals) = totals.filter(|_| self.read_asked.is_none()) {
            let (is_first, wants_owners) = (self.readings.is_none(), self.owners.is_due(&totals));
            let request = Request::Read { totals: totals.clone(), is_first, leaks, wants_owners, is_recording };
            match self.link.version {
                Some(_) => self.link.send(&request, now)?,
                None => self.held_request = Some(request),
            }
            self.read_asked = Some(now);
            self.asked_totals = totals;
        }
        if self.status_asked.is_none() {
            let events_since = self.status.as_ref().map_or(0, |status| status.event_count);
            self.link.send(&Request::Status { events_since, offers_room }, now)?;
            self.status_asked = Some(now);
        }
        Ok(())
    }

    pub fn collect(&mut self, process: ProcessId, events: &mut Vec<Event>) -> io::Result<()> {
        while let Some(reply) = self.link.try_receive(MAX_ROUTINE_BYTES)? {
            match reply {
                Reply::Error(_) if self.link.mismatch().is_some() => {
                    (self.status_asked, self.read_asked) = (None, None)
                }
                Reply::Status(mut status) if self.status_asked.take().is_some() => {
                    events.extend(status.events.drain(..).map(|(time, what)| Event { time, process, what }));
                    self.status = Some(status);
                    if let Some(request) = self.held_request.take() {
                        self.link.send(&request, Instant::now())?;
                    }
                }
                Reply::Readings(readings, owners) if self.read_asked.take().is_some() => {
                    owners.into_iter().for_each(|owners| self.owners.update(owners));
                    let taken = |reading: &Reading| (reading.resident_bytes(), reading.unclaimed_bytes);
                    self.has_moved = !readings.iter().map(taken).eq(self.readings.iter().flatten().map(taken));
                    self.readings = Some(readings);
                    self.refusal = None;
                    self.is_fresh = true;
                    self.read_totals = std::mem::take(&mut self.asked_totals);
                }
                Reply::Error(problem) if self.read_asked.take().is_some() => {
                    self.readings = None;
                    self.refusal = Some(problem.detail);
                }
                _ => return Err(ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }

    /// Whether it owes an answer to something that was asked since then.
    pub fn owes_since(&self, then: Instant) -> bool {
        self.status_asked.max(self.read_asked) >= Some(then)
    }

    pub fn reading(&self, uuid: &str) -> Option<&Reading> {
        self.readings.iter().flatten().find(|reading| reading.uuid == uuid)
    }

    pub fn trouble(&self, late: Duration) -> Option<String> {
        let is_late = |asked: Option<Instant>| asked.is_some_and(|asked| asked.elapsed() >= late);
        match (is_late(self.status_asked), is_late(self.read_asked)) {
            (true, _) => Some("The probe does not answer. If the process is stopped, send it SIGCONT.".into()),
            (_, true) => Some("The probe is waiting for the interpreter or the driver.".into()),
            _ => self.refusal.clone(),
        }
    }

    /// Joins the last reading with whichever of NVML's figures, from before it or from now, it belongs to.
    pub fn ledger(&self, index: u32, uuid: &str, total: Option<u64>, last: Option<&Ledger>) -> Ledger {
        let reading = self.reading(uuid);
        let then = self.read_totals.iter().find(|(other, _)| other == uuid).and_then(|(_, total)| *total);
        if then == total {
            return join_ledger(index, uuid, total, reading);
        }
        let usual = last.and_then(|ledger| ledger.context_bytes).unwrap_or(0);
        let totals: Vec<u64> = [total, then].into_iter().flatten().filter(|_| self.is_fresh).collect();
        join_nearest(index, uuid, &totals, reading, usual).unwrap_or_else(|| join_ledger(index, uuid, total, None))
    }
}
