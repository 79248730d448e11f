//! One host as the view knows it: the state of its stream, and the history of what the stream does not keep.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use vramscope_analysis::stream::{host_state::HostState, playback::Playback};
use vramscope_protocol::{
    Time,
    process_id::ProcessId,
    record::{Caption, Record},
};
use vramscope_system::cpu_seconds;

use super::source::Source;

/// As many as the widest terminal could show.
const SAMPLES: usize = 400;

/// Memory, utilisation, temperature and power.
pub type Gauges = [Option<u64>; 4];

#[derive(Clone, Copy, Default)]
pub struct ProcessLoad {
    pub cpu_percent: Option<f64>,
    pub age_seconds: Option<f64>,
    cpu_seconds: Option<(Time, f64)>,
}

pub enum Feed {
    /// This machine, whose /proc has more.
    Local,
    Remote,
    /// With the moment that is shown, and the seconds between two samples.
    Recording(Playback, Time, f64),
}

pub struct Host {
    pub state: HostState,
    pub feed: Feed,
    /// A recording has none.
    pub source: Option<Arc<dyn Source>>,
    pub trouble: Option<&'static str>,
    pub is_paused: bool,
    pub gauges: BTreeMap<u32, VecDeque<Gauges>>,
    pub usage: BTreeMap<ProcessId, ProcessLoad>,
}

impl Host {
    pub fn new(feed: Feed, source: Option<Arc<dyn Source>>) -> Self {
        Self {
            state: HostState::default(),
            feed,
            source,
            trouble: None,
            is_paused: false,
            gauges: BTreeMap::new(),
            usage: BTreeMap::new(),
        }
    }

    pub fn advance(&mut self, records: Vec<Record>) {
        self.trouble = None;
        for record in records {
            match record {
                Record::Hello(hello) => self.state.reconnect(hello),
                record => self.state.apply(record),
            }
        }
        match self.feed {
            Feed::Local => self.read_usage(),
            Feed::Recording(..) if self.is_paused => return,
            Feed::Recording(.., seconds) => self.skip(seconds),
            Feed::Remote => {}
        }
        for device in &self.state.devices {
            let history = self.gauges.entry(device.device).or_default();
            let [busy, heat, power] = [device.utilization_percent, device.temperature_celsius, device.power_watts]
                .map(|it| it.map(u64::from));
            history.push_back([device.used_bytes, busy, heat, power]);
            history.drain(..history.len().saturating_sub(SAMPLES));
        }
    }

    pub fn caption(&self) -> Option<&Caption> {
        let Feed::Recording(_, moment, _) = self.feed else { return None };
        self.state.hello.caption_at(moment)
    }

    /// Moves a recording on, or back. It stops at its end.
    pub fn skip(&mut self, seconds: f64) {
        if let Feed::Recording(playback, moment, _) = &mut self.feed {
            *moment = playback.seek(&mut self.state, *moment + seconds);
            self.is_paused |= *moment >= playback.range.1;
            self.gauges.retain(|_, _| seconds >= 0.0);
        }
    }

    fn read_usage(&mut self) {
        let uptime = rustix::time::clock_gettime(rustix::time::ClockId::Boottime).tv_sec as f64;
        let (before, time) = (std::mem::take(&mut self.usage), vramscope_system::now());
        for id in self.state.processes.keys() {
            let (now, then) = (cpu_seconds(*id), before.get(id).and_then(|usage| usage.cpu_seconds));
            let cpu_percent = now.zip(then).map(|(now, (since, then))| 100.0 * (now - then) / (time - since).max(0.01));
            let age_seconds = Some((uptime - id.start as f64 / procfs::ticks_per_second() as f64).max(0.0));
            self.usage.insert(*id, ProcessLoad { cpu_percent, age_seconds, cpu_seconds: now.map(|now| (time, now)) });
        }
    }
}
