//! Finds which listed process each of the others descends from, through any number of unlisted ones.

use std::{
    collections::{BTreeMap, HashMap},
    iter::successors,
    time::{Duration, Instant},
};

use vramscope_protocol::{process::Process, process_id::ProcessId};

/// Between two listed processes there may be a shell that ends, which only a new look at /proc shows.
const REREAD_PERIOD: Duration = Duration::from_secs(5);
/// A PID that is reused while /proc is read could close a circle.
const MAX_DEPTH: usize = 100;

#[derive(Default)]
pub struct Ancestry {
    nearest: BTreeMap<ProcessId, Option<ProcessId>>,
    read: Option<Instant>,
}

impl Ancestry {
    pub fn fill_in(&mut self, processes: &mut [Process]) {
        let is_current = self.read.is_some_and(|then| then.elapsed() < REREAD_PERIOD)
            && self.nearest.len() == processes.len()
            && processes.iter().all(|process| self.nearest.contains_key(&process.id));
        if !is_current {
            *self = Self { nearest: nearest_ancestors(processes), read: Some(Instant::now()) };
        }
        for process in processes {
            process.ancestor = self.nearest[&process.id];
        }
    }
}

/// Lightning's rank 0 is the script that the user started. It starts the other ranks, and only they get variables.
pub fn find_first_ranks(processes: &mut [Process]) {
    let is_first = |one: &Process, job| one.rank == Some(0) && one.job == job;
    let seconds = processes.iter().filter(|one| one.rank == Some(1) && one.job.is_some());
    let seconds = seconds.filter(|one| !processes.iter().any(|other| is_first(other, one.job.clone())));
    let started: Vec<_> =
        seconds.filter_map(|one| Some((one.parent.as_ref()?.pid, one.name.clone(), one.job.clone()))).collect();
    for (pid, name, job) in started {
        if let Some(first) = processes.iter_mut().find(|one| one.pid == pid && one.name == name && one.rank.is_none()) {
            (first.rank, first.job) = (Some(0), job);
        }
    }
}

pub fn descends_from(pid: u32, root: u32) -> bool {
    successors(Some(pid), |pid| vramscope_system::stat(*pid).map(|stat| stat.ppid as u32))
        .take(MAX_DEPTH)
        .any(|pid| pid == root)
}

fn nearest_ancestors(processes: &[Process]) -> BTreeMap<ProcessId, Option<ProcessId>> {
    let listed: HashMap<_, _> = processes.iter().map(|process| (process.pid, process.id)).collect();
    let mut parents = HashMap::new();
    let mut parent_of =
        |pid: &u32| *parents.entry(*pid).or_insert_with(|| vramscope_system::stat(*pid).map(|stat| stat.ppid as u32));
    let nearest = |process: &Process| {
        let mut ancestors = successors(Some(process.pid), &mut parent_of).skip(1).take(MAX_DEPTH);
        (process.id, ancestors.find_map(|pid| listed.get(&pid).copied()))
    };
    processes.iter().map(nearest).collect()
}
