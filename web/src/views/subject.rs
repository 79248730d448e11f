//! One process on one device, with the map and the holders that are fetched for it.

use std::{sync::Arc, time::Duration};

use gloo_timers::future::sleep;
use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_protocol::{
    Time,
    action_kind::ActionKind,
    device::DeviceRef,
    event::{Event, EventKind},
    holder::Holders,
    ledger::Ledger,
    map::{Map, Segment},
    problem::{Problem, Result},
    process::Process,
};

use crate::{
    api,
    store::{Connection, Store},
};

/// How often the map is fetched while memory moves.
const MAP_PERIOD: Duration = Duration::from_millis(700);
/// An older map is mostly sent again as it was, which for a large one costs the process's host a good part of a core.
const PAUSE_PER_BLOCK: Duration = Duration::from_micros(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A search follows the end of a cell by this much, so that "Run All" causes one and not many.
const SETTLE: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
pub struct Subject {
    pub process: Memo<Process>,
    /// NVML's index. `None` is the `cpu` device.
    pub device: Option<u32>,
    pub ledger: Memo<Option<Ledger>>,
    pub segments: Memo<Arc<Vec<Segment>>>,
    /// When the segments were read, if they have moved since.
    pub stale_map: RwSignal<Option<Time>>,
    pub holders: Memo<Option<Arc<Holders>>>,
    pub search_error: RwSignal<Option<Problem>>,
    pub is_searching: RwSignal<bool>,
    /// Notify it to search again.
    pub search: Trigger,
}

impl Subject {
    pub fn new(store: Store, process: Memo<Process>, device: Option<u32>) -> Self {
        let id = process.read_untracked().id;
        let map = RwSignal::new(None::<Map>);
        let holders = RwSignal::new(None::<Arc<Holders>>);
        let segments_of = move |map: Option<&Map>| {
            let part = map.into_iter().flat_map(|map| &map.devices).find(|part| Some(part.device) == device);
            Arc::new(part.map(|part| part.segments.clone()).unwrap_or_default())
        };
        let recorded = Memo::new(move |_| {
            let host_state = store.host_state.read();
            (host_state.maps.get(&id).map(|map| map.time), host_state.holders.get(&id).map(|holders| holders.time))
        });
        let subject = Self {
            process,
            device,
            ledger: Memo::new(move |_| {
                process.read().memory.iter().find(|ledger| Some(ledger.device) == device).cloned()
            }),
            segments: Memo::new(move |_| match recorded.get().0 {
                Some(_) => segments_of(store.host_state.read_untracked().maps.get(&id)),
                None => segments_of(map.read().as_ref()),
            }),
            holders: Memo::new(move |_| match recorded.get().1 {
                // A recording has those of the process's default device.
                Some(_) if device.is_none() != process.read_untracked().memory.is_empty() => None,
                Some(_) => store.host_state.read_untracked().holders.get(&id).cloned().map(Arc::new),
                None => holders.get(),
            }),
            stale_map: RwSignal::new(None),
            search_error: RwSignal::new(None),
            is_searching: RwSignal::new(false),
            search: Trigger::new(),
        };
        let is_reachable = Memo::new(move |_| {
            let is_awake = process.with(|process| process.attached && process.parked.is_none());
            store.connection.get() == Connection::Live
                && is_awake
                && store.host_state.read().processes.contains_key(&id)
        });
        if device.is_some() {
            spawn(subject.keep_map(store, is_reachable, map));
        }
        subject.keep_holders(store, is_reachable, holders);
        subject
    }

    pub fn device_ref(self) -> DeviceRef {
        self.device.map_or(DeviceRef::Cpu, DeviceRef::Index)
    }

    pub async fn fetch_holders(self, store: Store) -> Result<Holders> {
        let id = self.process.read_untracked().id;
        api::get(store, &format!("processes/{id}/holders?device={}", self.device_ref())).await
    }

    async fn keep_map(self, store: Store, is_reachable: Memo<bool>, map: RwSignal<Option<Map>>) {
        let path = format!("processes/{}/map", self.process.read_untracked().id);
        let mut mapped = None;
        loop {
            let ledger =
                Some((self.ledger.get_untracked(), self.holders.read_untracked().as_ref().map(|found| found.time)));
            let mut pause = MAP_PERIOD;
            if is_reachable.get_untracked() && ledger != mapped {
                let asked = store.now.get_untracked();
                if let Ok(fetched) = api::get::<Map>(store, &path).await {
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

    /// Searches when the view opens, when asked, and when a cell or an action has ended. Never on a timer.
    fn keep_holders(self, store: Store, is_reachable: Memo<bool>, holders: RwSignal<Option<Arc<Holders>>>) {
        let id = self.process.read_untracked().id;
        let last_pause = Memo::new(move |before: Option<&Option<f64>>| match self.process.read().cell_running {
            Some(true) => before.copied().flatten(),
            // A finding comes in the middle of a script's work, so it is no reason to pause that.
            _ => {
                let is_pause = |event: &&Event| event.process == id && !matches!(event.what, EventKind::Finding { .. });
                store.host_state.read().events.iter().rev().find(is_pause).map(|event| event.time)
            }
        });
        Effect::new(move || {
            self.search.track();
            last_pause.track();
            self.is_searching.set(is_reachable.get());
            if is_reachable.get() {
                spawn(async move {
                    sleep(SETTLE).await;
                    let found = self.fetch_holders(store).await;
                    self.search_error.set(found.map(|found| holders.set(Some(Arc::new(found)))).err());
                    self.is_searching.set(false);
                });
            }
        });
    }

    /// What `action` would free now: the cache as it is, and beyond it what the last search found.
    pub fn predicted(self, action: ActionKind) -> Option<u64> {
        let cached = if self.device.is_some() {
            self.ledger.read().as_ref().and_then(|ledger| ledger.cached_bytes)
        } else {
            Some(0)
        };
        match action {
            ActionKind::EmptyCache => cached,
            ActionKind::Wake => self.process.read().parked.as_ref().map(|parked| parked.size_bytes),
            _ if self.process.read().parked.is_some() => None,
            ActionKind::Park | ActionKind::Kill => {
                self.process.read().sum(|ledger| ledger.total_bytes).filter(|_| self.device.is_some())
            }
            _ => {
                let found = self.holders.get()?;
                Some(cached? + found.offer(action)?.saturating_sub(found.offer(ActionKind::EmptyCache).unwrap_or(0)))
            }
        }
    }
}
