//! The times during which anything was spilled. Each is one rescue, and a close series of them gets a warning.

use std::time::{Duration, Instant};

use vramscope_protocol::{
    rescue::Rescue,
    text::{duration, size},
};

/// So many episodes in a row, each soon after the last, are no spike.
const SERIES: usize = 3;
/// A gap is short if it is under this, or under the length of the episode before it.
const SHORT_GAP: Duration = Duration::from_secs(1);
/// Nor is one that lasts this long.
const LONG_EPISODE: Duration = Duration::from_secs(30);

struct Episode {
    start: Instant,
    last_spill: Instant,
    /// `None` once it has been reported.
    rescue: Option<Rescue>,
}

/// Episodes that have followed each other closely.
struct Series {
    start: Instant,
    count: usize,
    spilled_time: Duration,
    most_bytes: u64,
    /// A new episode after this begins a new series.
    lasts_until: Option<Instant>,
}

#[derive(Default)]
pub struct Episodes {
    present: Option<Episode>,
    ended: Vec<Rescue>,
    series: Option<Series>,
    is_news: bool,
    has_warned: bool,
}

impl Episodes {
    /// `total_bytes` are spilled now, and the last of them took `time` to get.
    pub fn add(&mut self, uuid: &str, size_bytes: u64, total_bytes: u64, time: Duration) {
        let now = Instant::now();
        if self.present.is_none() {
            self.is_news = true;
            let earlier = self.series.take().filter(|series| series.lasts_until.is_some_and(|until| now < until));
            let new = Series { start: now, count: 0, spilled_time: Duration::ZERO, most_bytes: 0, lasts_until: None };
            let series = self.series.insert(earlier.unwrap_or(new));
            series.count += 1;
        }
        let first = || Rescue { uuid: Some(uuid.into()), requested_bytes: size_bytes, ..Rescue::default() };
        let episode =
            self.present.get_or_insert_with(|| Episode { start: now, last_spill: now, rescue: Some(first()) });
        episode.last_spill = now;
        if let Some(rescue) = &mut episode.rescue {
            rescue.spilled_bytes = rescue.spilled_bytes.max(total_bytes);
            rescue.seconds += time.as_secs_f64();
        }
        self.series.iter_mut().for_each(|series| series.most_bytes = series.most_bytes.max(total_bytes));
    }

    pub fn end(&mut self) {
        let (Some(episode), Some(series)) = (self.present.take(), &mut self.series) else { return };
        let length = episode.start.elapsed();
        series.spilled_time += length;
        series.lasts_until = Some(Instant::now() + length.max(SHORT_GAP));
        self.ended.extend(episode.rescue);
    }

    pub fn take_news(&mut self) -> bool {
        std::mem::take(&mut self.is_news)
    }

    pub fn last_spill(&self) -> Option<Instant> {
        self.present.as_ref().map(|episode| episode.last_spill)
    }

    pub fn take_rescues(&mut self, is_due: impl Fn(Instant) -> bool) -> Vec<Rescue> {
        let present =
            self.present.as_mut().filter(|episode| is_due(episode.last_spill)).and_then(|it| it.rescue.take());
        self.ended.drain(..).chain(present).collect()
    }

    /// `obstacle` is the warning for a process that cannot spill.
    pub fn take_warning(&mut self, obstacle: Option<String>) -> Option<String> {
        let warning = obstacle.or_else(|| self.on_series()).filter(|_| !self.has_warned);
        self.has_warned |= warning.is_some();
        warning
    }

    fn on_series(&self) -> Option<String> {
        let (series, present) = (self.series.as_ref()?, self.present.as_ref().map(|episode| episode.start.elapsed()));
        if series.count < SERIES && present < Some(LONG_EPISODE) {
            return None;
        }
        let (spilled, whole) = (series.spilled_time + present.unwrap_or_default(), series.start.elapsed());
        let habit = if series.count < SERIES { "keeps spilled memory" } else { "spills in every step" };
        Some(format!(
            "This job {habit}, up to {}. It had tensors in host RAM for {:.0}% of the last {}, and the GPU \
             reads those many times more slowly. `vramscope peak {}` shows which change would make the step fit.",
            size(series.most_bytes),
            100.0 * spilled.div_duration_f64(whole),
            duration(whole.as_secs_f64().ceil()),
            std::process::id()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_episode_warns_that_the_job_keeps_spilled_memory() {
        let mut episodes = Episodes::default();
        episodes.add("GPU-a", 100, 100, Duration::ZERO);
        assert_eq!(episodes.take_warning(None), None);
        episodes.present.as_mut().unwrap().start -= LONG_EPISODE;
        assert!(episodes.take_warning(None).unwrap().starts_with("This job keeps spilled memory"));
    }

    #[test]
    fn each_episode_is_one_rescue_and_the_third_in_a_row_warns_once() {
        let mut episodes = Episodes::default();
        let mut spike = || {
            (1..=2).for_each(|count| episodes.add("GPU-a", 100, 100 * count, Duration::ZERO));
            episodes.end();
            let spilled: Vec<_> = episodes.take_rescues(|_| false).iter().map(|it| it.spilled_bytes).collect();
            (spilled, episodes.take_warning(None).is_some())
        };
        let warned = [false, false, true, false].map(|has_warned| (vec![200], has_warned));
        assert_eq!([spike(), spike(), spike(), spike()], warned);
    }
}
