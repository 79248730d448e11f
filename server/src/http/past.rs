//! The routes about the past. The last minutes come from memory, and the rest from history, if that can be read.

use axum::{
    Extension, Json,
    extract::{Query, rejection::QueryRejection},
};
use serde::Deserialize;
use utoipa::IntoParams;
use vramscope_protocol::{
    Time,
    event::{Event, Events},
    past::{Log, PastProcesses},
    problem::{Problem, Result},
    process_id::ProcessId,
    timeline::{History, Series, Timeline, thin},
};
use vramscope_render::event::EventText;

use super::{
    App, State,
    access::Right,
    error::{Failure, Reply},
};

/// Memory has every point of this many seconds.
const RECENT_SECONDS: f64 = 120.0;
/// Beside more than an hour of history, those seconds are thinned to match.
const STEPS: f64 = 3600.0;

#[derive(Clone, Copy, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Span {
    /// A process's id.
    #[param(value_type = Option<String>)]
    process: Option<ProcessId>,
    /// In seconds since the epoch, like `until`.
    since: Option<Time>,
    until: Option<Time>,
}

type Asked = std::result::Result<Query<Span>, QueryRejection>;

impl Span {
    fn limits(self) -> (Time, Time) {
        (self.since.unwrap_or(0.0).max(0.0), self.until.unwrap_or(Time::INFINITY).max(0.0))
    }
}

impl App {
    /// A recording has no history.
    pub(super) fn stored<T: Default>(
        &self,
        read: impl FnOnce(&vramscope_store::history::History) -> anyhow::Result<T>,
    ) -> Result<T> {
        let history = &self.history;
        let unreadable = |error| Problem::refused(format!("Cannot read {}: {error:#}.", history.path().display()));
        if self.hub.replay.is_some() { Ok(T::default()) } else { read(history).map_err(unreadable) }
    }
}

/// Show a process's memory over time or, if no process is given, each device's.
///
/// A point is valid until the next. A process's series with no device is its host RAM. A longer span has coarser
/// points, which keep the highest and lowest values.
#[utoipa::path(get, path = "/history", params(Span), responses((status = OK, body = History), Failure))]
pub async fn history(app: State, span: Asked) -> Reply<Json<History>> {
    let span = span?.0;
    let read = move |app: &App| {
        let ((since, until), now) = (span.limits(), app.hub.shared().live.host_state.time);
        let stored = app.stored(|history| history.timelines(span.process, since, until.min(now)));
        let mut series = stored.unwrap_or_default();
        let live = &app.hub.shared().live;
        for (subject, timeline) in
            live.host_state.timelines.iter().filter(|(subject, _)| subject.process == span.process)
        {
            let at = series.iter().position(|one| one.subject == *subject).unwrap_or_else(|| {
                series.push(Series { subject: *subject, points: Timeline::default() });
                series.len() - 1
            });
            let points = &mut series[at].points;
            let first = points.0.first().map(|point| point.time);
            let last = points.0.last().map(|point| point.time);
            let recent = timeline.between(last.map_or(since, |last| last.min(now - RECENT_SECONDS).max(since)), until);
            let length = until.min(now) - first.unwrap_or(now).max(since);
            points.merge(Timeline(thin(recent, if length > STEPS { length / STEPS } else { 0.0 })));
        }
        series.sort_by_key(|one| one.subject);
        Ok(History { series })
    };
    app.0.blocking(read).await.map(Json)
}

/// List cells, phases, errors, findings, actions and exits: the latest 5,000 in the time range. Phases are left out first.
#[utoipa::path(get, path = "/events", params(Span), responses((status = OK, body = Events), Failure))]
pub async fn events(app: State, span: Asked) -> Reply<Json<Events>> {
    let span = span?.0;
    let read = move |app: &App| {
        let (since, until) = span.limits();
        let is_wanted =
            |event: &&Event| (since..=until).contains(&event.time) && span.process.is_none_or(|id| id == event.process);
        let mut events: Vec<_> = app.hub.shared().live.host_state.events.iter().filter(is_wanted).cloned().collect();
        let key = |event: &Event| (event.time.to_bits(), event.process, event.what.label());
        let known: std::collections::HashSet<_> = events.iter().map(key).collect();
        let stored = app.stored(|history| history.events(span.process, since, until)).unwrap_or_default();
        events.extend(stored.into_iter().rev().filter(|event| !known.contains(&key(event))));
        events.sort_by(|a, b| a.time.total_cmp(&b.time));
        Ok(Events { events })
    };
    app.0.blocking(read).await.map(Json)
}

/// List the processes that have exited: the latest 1,000 that ran in the time range.
#[utoipa::path(get, path = "/history/processes", params(Span), responses((status = OK, body = PastProcesses), Failure))]
pub async fn processes(app: State, span: Asked) -> Reply<Json<PastProcesses>> {
    let span = span?.0;
    let (since, until) = span.limits();
    let read = move |app: &App| app.stored(|history| history.past_processes(span.process, since, until));
    Ok(Json(PastProcesses { processes: app.0.blocking(read).await? }))
}

/// List the actions that were done, and who requested them: the latest 1,000 in the time range.
#[utoipa::path(get, path = "/actions", params(Span), responses((status = OK, body = Log), Failure))]
pub async fn log(app: State, right: Extension<Right>, span: Asked) -> Reply<Json<Log>> {
    let span = span?.0;
    let (since, until) = span.limits();
    let read = move |app: &App| {
        app.stored(|history| {
            app.runner.resolve_open_entries(|process| app.hub.target(process).ok());
            history.logged(span.process, since, until)
        })
    };
    let mut actions = app.0.blocking(read).await?;
    // An error may name a variable.
    for logged in actions.iter_mut().filter(|_| *right == Right::Look) {
        logged.error = None;
    }
    Ok(Json(Log { actions }))
}
