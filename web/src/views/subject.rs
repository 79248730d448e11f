//! One process on the chosen devices, with the map and the holders that are fetched for it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use gloo_timers::future::sleep;
use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_protocol::{
    Time,
    action_kind::ActionKind,
    device::DeviceRef,
    holder::Holders,
    ledger::Ledger,
    map::{Map, Segment},
    problem::{Problem, Result},
    process::Process,
};
use vramscope_render::{
    headline::{Headline, cached_bytes_of, has_fallen, holders_age, predicted_now},
    process::LastRequest,
};

use crate::{
    api,
    store::{Connection, Store, change},
};

/// How often the map is fetched while memory moves.
const MAP_PERIOD: Duration = Duration::from_millis(700);
/// Sending a large map costs the process's host tens of milliseconds, so one that is behind is followed by a pause.
const PAUSE_PER_BLOCK: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A search follows the end of a cell by this much, so that "Run All" causes one and not many.
const SETTLE: Duration = Duration::from_millis(300);

/// What a process's view shows, and its buttons touch.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    AllGpus,
    /// By NVML's index.
    Gpu(u32),
    Cpu,
}

impl Scope {
    /// A device that the process does not use is no choice.
    pub fn of(process: &Process, chosen: Option<&DeviceRef>) -> Self {
        let named = process.memory.iter().find(|l| chosen.is_some_and(|device| device.names(l.device, &l.uuid)));
        match named {
            Some(ledger) => Self::Gpu(ledger.device),
            None if process.memory.is_empty() || chosen == Some(&DeviceRef::Cpu) => Self::Cpu,
            None => Self::AllGpus,
        }
    }

    pub fn covers(self, device: u32) -> bool {
        self == Self::AllGpus || self == Self::Gpu(device)
    }

    /// As a request or a link names it.
    pub fn device(self) -> Option<DeviceRef> {
        match self {
            Self::AllGpus => None,
            Self::Gpu(index) => Some(DeviceRef::Index(index)),
            Self::Cpu => Some(DeviceRef::Cpu),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Subject {
    pub process: Memo<Process>,
    pub scope: Scope,
    /// Those in scope, and their devices.
    pub ledgers: Memo<Vec<Ledger>>,
    pub devices: Memo<Vec<u32>>,
    /// By device, for those that have any.
    pub segments: Memo<BTreeMap<u32, Arc<Vec<Segment>>>>,
    /// When the segments were read, if they have moved since.
    pub stale_map: RwSignal<Option<Time>>,
    /// How the last request for the map ended. `None` until one has.
    pub map_answer: RwSignal<Option<Result<()>>>,
    pub holders: Memo<Option<Arc<Holders>>>,
    pub is_gone: Memo<bool>,
    pub has_exited: Memo<bool>,
    now: RwSignal<Time>,
    /// On every GPU, with its descendants'.
    family_bytes: Memo<Option<u64>>,
    pub search_error: RwSignal<Option<Problem>>,
    pub is_searching: RwSignal<bool>,
    /// Notify it to search again.
    pub search: Trigger,
}

impl Subject {
    pub fn new(store: Store, process: Memo<Process>, scope: Scope, is_gone: Memo<bool>) -> Self {
        let id = process.read_untracked().id;
        let map = RwSignal::new(None::<Map>);
        let holders = RwSignal::new(None::<Arc<Holders>>);
        let segments_of = move |map: Option<&Map>| {
            let parts = map.into_iter().flat_map(|map| &map.devices);
            let shown = parts.filter(|part| scope.covers(part.device) && !part.segments.is_empty());
            shown.map(|part| (part.device, Arc::new(part.segments.clone()))).collect::<BTreeMap<_, _>>()
        };
        let recorded = Memo::new(move |_| {
            let host_state = store.host_state.read();
            (host_state.maps.get(&id).map(|map| map.time), host_state.holders.get(&id).map(|holders| holders.time))
        });
        let ledgers = Memo::new(move |_| {
            process.read().memory.iter().filter(|ledger| scope.covers(ledger.device)).cloned().collect::<Vec<_>>()
        });
        let subject = Self {
            process,
            scope,
            ledgers,
            devices: Memo::new(move |_| ledgers.read().iter().map(|ledger| ledger.device).collect()),
            segments: Memo::new(move |_| match recorded.get().0 {
                Some(_) => segments_of(store.host_state.read_untracked().maps.get(&id)),
                None => segments_of(map.read().as_ref()),
            }),
            holders: Memo::new(move |_| match recorded.get().1 {
                // A recording has those of all the process's GPUs or, where it uses none, of the CPU.
                Some(_) if ledgers.read_untracked().len() != process.read_untracked().memory.len() => None,
                Some(_) => store.host_state.read_untracked().holders.get(&id).cloned().map(Arc::new),
                None => holders.get(),
            }),
            family_bytes: Memo::new(move |_| {
                store.host_state.read().family(id).map(|member| member.sum(|ledger| ledger.total_bytes)).sum()
            }),
            is_gone,
            has_exited: Memo::new(move |_| is_gone.get() && store.host_state.read().exit_time(id).is_some()),
            now: store.now,
            map_answer: RwSignal::new(None),
            stale_map: RwSignal::new(None),
            search_error: RwSignal::new(None),
            is_searching: RwSignal::new(false),
            search: Trigger::new(),
        };
        let is_reachable = Memo::new(move |_| {
            let is_awake = process.with(|process| process.attached && process.parked.is_none());
            store.connection.get() == Connection::Live && is_awake && !subject.is_gone.get()
        });
        if subject.is_on_gpu() {
            spawn(subject.keep_map(store, is_reachable, map));
        }
        subject.keep_holders(store, is_reachable, holders);
        subject
    }

    pub fn ledger(self, device: u32) -> Option<Ledger> {
        self.ledgers.read().iter().find(|ledger| ledger.device == device).cloned()
    }

    pub fn is_on_gpu(self) -> bool {
        self.scope != Scope::Cpu
    }

    /// Where it is, as in ` on GPU 1`. A process that uses one GPU needs no such words.
    pub fn place(self) -> String {
        match (self.scope, self.process.read().memory.len()) {
            (Scope::Cpu, 1..) => " on the CPU".into(),
            (Scope::Gpu(index), 2..) => format!(" on GPU {index}"),
            (Scope::AllGpus, count @ 2..) => format!(" on {count} GPUs"),
            _ => String::new(),
        }
    }

    pub async fn fetch_holders(self, store: Store) -> Result<Holders> {
        let id = self.process.read_untracked().id;
        let query = self.scope.device().map(|device| format!("?device={device}")).unwrap_or_default();
        api::get(store, &format!("processes/{id}/holders{query}")).await
    }

    async fn keep_map(self, store: Store, is_reachable: Memo<bool>, map: RwSignal<Option<Map>>) {
        let path = format!("processes/{}/map", self.process.read_untracked().id);
        let mut mapped = None;
        loop {
            let ledger =
                Some((self.ledgers.get_untracked(), self.holders.read_untracked().as_ref().map(|found| found.time)));
            let mut pause = MAP_PERIOD;
            if is_reachable.get_untracked() && ledger != mapped {
                let asked = store.now.get_untracked();
                let known = map.read_untracked().as_ref().and_then(|old| old.revision);
                let query = known.map(|revision| format!("?known={revision}")).unwrap_or_default();
                let answer = api::get::<Option<Map>>(store, &format!("{path}{query}")).await;
                change(self.map_answer, Some(answer.as_ref().map(|_| ()).map_err(Clone::clone)));
                // Until a newer one comes, the map that is shown is as old as it was.
                self.stale_map.set(map.read_untracked().as_ref().map(|old| old.time));
                if let Ok(Some(fetched)) = answer {
                    // A busy probe answers with an older map. It is asked again until it has caught up.
                    mapped = ledger.filter(|_| fetched.time >= asked - MAP_PERIOD.as_secs_f64());
                    if mapped.is_none() {
                        let segments = fetched.devices.iter().flat_map(|part| &part.segments);
                        let blocks: usize = segments.map(|segment| segment.blocks.len()).sum();
                        pause = (PAUSE_PER_BLOCK * blocks as u32).clamp(MAP_PERIOD, LONGEST_PAUSE);
                    }
                    self.stale_map.set(mapped.is_none().then_some(fetched.time));
                    map.set(Some(fetched));
                }
            }
            sleep(pause).await;
        }
    }

    /// Searches when the view opens, when asked, when a cell or an action has ended, and when a program that has freed
    /// memory rests. Never on a timer.
    fn keep_holders(self, store: Store, is_reachable: Memo<bool>, holders: RwSignal<Option<Arc<Holders>>>) {
        let id = self.process.read_untracked().id;
        let last_pause = Memo::new(move |before: Option<&Option<f64>>| match self.process.read().cell_running {
            Some(true) => before.copied().flatten(),
            _ => store.host_state.read().last_pause(id),
        });
        let last = RwSignal::new(LastRequest::default());
        let is_due = Memo::new(move |_| {
            last.read().may_be_repeated(&self.process.read(), self.now.get())
                && holders.get().is_some_and(|found| has_fallen(&found, &self.ledgers.read()))
        });
        Effect::new(move || {
            if is_due.get() && !self.is_searching.get_untracked() {
                self.search.notify();
            }
        });
        Effect::new(move || {
            self.search.track();
            last_pause.with(|_| ());
            self.is_searching.set(is_reachable.get());
            if is_reachable.get() {
                spawn(async move {
                    sleep(SETTLE).await;
                    last.set(LastRequest {
                        time: self.now.get_untracked(),
                        memory: self.process.get_untracked().memory,
                    });
                    let found = self.fetch_holders(store).await;
                    self.search_error.set(found.map(|found| holders.set(Some(Arc::new(found)))).err());
                    self.is_searching.set(false);
                });
            }
        });
    }

    pub fn headline(self) -> Headline {
        let (process, found) = (self.process.get(), self.holders.get());
        if self.is_gone.get() {
            return Headline::of_gone(&self.ledgers.read(), &self.place(), self.has_exited.get());
        }
        if self.scope == Scope::Cpu && found.is_none() && !process.memory.is_empty() && process.parked.is_none() {
            return Headline::of_unsearched_cpu();
        }
        Headline::of_parked(&process).unwrap_or_else(|| {
            Headline::new(&process, &self.ledgers.get(), found.as_deref(), &self.place(), self.now.get())
        })
    }

    /// Only where the memory may have changed since the search.
    pub fn holders_age(self) -> Option<String> {
        holders_age(&self.process.read(), &self.ledgers.read(), &*self.holders.get()?, self.now.get())
    }

    /// What `action` would free now.
    pub fn predicted(self, action: ActionKind) -> Option<u64> {
        match action {
            ActionKind::EmptyCache => cached_bytes_of(&self.ledgers.read()),
            ActionKind::Wake => self.process.read().parked.as_ref().map(|parked| parked.size_bytes),
            ActionKind::Kill => self.family_bytes.get().filter(|bytes| *bytes > 0),
            _ if self.process.read().parked.is_some() => None,
            ActionKind::Park => self.process.read().sum(|ledger| ledger.total_bytes),
            _ => predicted_now(action, &self.ledgers.read(), &*self.holders.get()?),
        }
    }
}
