//! A process's actions, from their start to their reports.
//!
//! What is shown comes from the server's log, so it is the same after a reload and in every tab. The answer to a request
//! of this view stands in only until the log has it, which is never if the log cannot be written.

use std::{collections::BTreeSet, time::Duration};

use gloo_net::http::Method;
use gloo_timers::future::sleep;
use leptos::{
    prelude::*,
    task::{spawn_local, spawn_local_scoped_with_cancellation as spawn},
};
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    Time,
    action::{Action, ActionRequest, ActionState, Waiting},
    action_kind::ActionKind,
    event::{Event, EventKind},
    holder::Loss,
    holder_id::HolderId,
    past::{Log, Logged},
    problem::{Problem, Result},
    process::Process,
    process_id::ProcessId,
};
use vramscope_render::event::LoggedText;
use vramscope_render::news::latest;

use super::{log::WRITE_DELAYS, report::Account};
use crate::{
    api,
    store::{Connection, Store, change, tab_storage},
};

/// While an action runs. The stream tells when one starts or stops waiting.
const POLL_PERIOD: Duration = Duration::from_millis(300);
/// An action that does not ask is not started twice within this time, as by a key that is held down.
const REPEAT_MILLISECONDS: f64 = 600.0;

#[derive(Clone, PartialEq)]
pub struct Ended {
    pub action: ActionKind,
    pub time: Time,
    pub account: Account,
    /// Who asked for it, and the one device that it was limited to.
    pub remarks: Vec<String>,
    /// Where it comes from the log, the name under which this tab remembers that it was dismissed.
    key: Option<String>,
}

#[derive(Clone, Copy)]
pub struct Progress {
    store: Store,
    id: ProcessId,
    pub is_gone: Memo<bool>,
    /// The process's entries, latest first.
    pub log: RwSignal<Vec<Logged>>,
    pub waiting: Memo<Vec<Waiting>>,
    /// The reports of those that wait, which say what each will take.
    plans: RwSignal<Vec<Action>>,
    /// Requests that have not been answered, and when the last was sent, by the browser's clock.
    sending: RwSignal<Vec<ActionKind>>,
    last_sent: StoredValue<(ActionKind, f64)>,
    /// The ids of actions that were seen before their end.
    unfinished: StoredValue<BTreeSet<String>>,
    from_log: RwSignal<Vec<Ended>>,
    answers: RwSignal<Vec<Ended>>,
    refresh: Trigger,
    /// It is notified when one of this interface's buttons starts an action.
    pub(super) pressed: Trigger,
}

fn dismissal_key(entry: &Logged) -> String {
    format!("vramscope-dismissed-{}-{}", entry.process, entry.time)
}

impl Progress {
    pub fn new(store: Store, id: ProcessId, process: Memo<Process>) -> Self {
        let is_gone = Memo::new(move |_| !store.host_state.read().processes.contains_key(&id));
        let progress = Self {
            store,
            id,
            is_gone,
            log: RwSignal::default(),
            waiting: Memo::new(move |_| if is_gone.get() { Vec::new() } else { process.read().waiting.clone() }),
            plans: RwSignal::default(),
            sending: RwSignal::default(),
            last_sent: StoredValue::default(),
            unfinished: StoredValue::default(),
            from_log: RwSignal::default(),
            answers: RwSignal::default(),
            refresh: Trigger::new(),
            pressed: Trigger::new(),
        };
        let last_action = Memo::new(move |_| {
            let is_its = |event: &&Event| event.process == id && matches!(event.what, EventKind::Action { .. });
            store.host_state.read().events.iter().rev().find(is_its).map(|event| event.time)
        });
        Effect::new(move || {
            progress.refresh.track();
            progress.waiting.with(|_| ());
            is_gone.with(|_| ());
            last_action.with(|_| ());
            if store.connection.get() == Connection::Live {
                spawn(progress.keep_up());
            }
        });
        progress
    }

    async fn keep_up(self) {
        while self.fetch().await {
            sleep(POLL_PERIOD).await;
        }
        for delay in WRITE_DELAYS {
            sleep(delay).await;
            self.fetch().await;
        }
    }

    /// True if it has to be asked again: an action is running, or the server did not answer.
    async fn fetch(self) -> bool {
        let store = self.store;
        let waiting: Vec<_> = self.waiting.read_untracked().iter().map(|one| one.id.clone()).collect();
        let mut plans = Vec::new();
        for id in &waiting {
            plans.extend(api::get::<Action>(store, &format!("actions/{id}")).await);
        }
        change(self.plans, plans);
        self.unfinished.write_value().extend(waiting.iter().cloned());

        let log = match api::get::<Log>(store, &format!("actions?process={}", self.id)).await {
            Err(problem) if problem.status >= 429 => return true,
            answer => answer.unwrap_or_default().actions,
        };
        let mut from_log = Vec::new();
        for entry in latest(&log, store.now.get_untracked()) {
            let key = dismissal_key(entry);
            if tab_storage().and_then(|storage| storage.get_item(&key).ok()?).is_none() {
                let (time, account) = (entry.ended.unwrap_or(entry.time), Account::of_entry(store, entry).await);
                let place = entry.place().map(|place| format!("Only {place}"));
                let remarks =
                    place.into_iter().chain([format!("{}, requested by {}", entry.action.label(), entry.by)]).collect();
                from_log.push(Ended { action: entry.action, time, account, remarks, key: Some(key) });
            }
        }
        change(self.from_log, from_log);
        let mut answers = self.answers.get_untracked();
        answers.retain(|answer| !log.iter().any(|entry| entry.ended.is_some() && answer.account.is_of(entry)));
        change(self.answers, answers);
        self.unfinished.write_value().retain(|id| log.iter().all(|entry| entry.id.as_ref() != Some(id)));
        let is_running =
            |entry: &Logged| !entry.state.is_over() && entry.id.as_ref().is_none_or(|id| !waiting.contains(id));
        let any_runs = log.iter().any(is_running);
        change(self.log, log);

        let unlogged: Vec<_> = self.unfinished.get_value().into_iter().filter(|id| !waiting.contains(id)).collect();
        for id in &unlogged {
            let answer = api::get::<Action>(store, &format!("actions/{id}")).await;
            self.unfinished.write_value().remove(id);
            if let Ok(report) = answer {
                self.take(report.action, Ok(report));
            }
        }
        any_runs || !unlogged.is_empty()
    }

    /// Takes in an answer about an action.
    fn take(self, action: ActionKind, answer: Result<Action>) {
        match answer {
            Ok(report) if !report.state.is_over() => _ = self.unfinished.write_value().insert(report.id),
            answer => {
                let time = self.store.now.get_untracked();
                self.answers.write().push(Ended {
                    action,
                    time,
                    account: answer.into(),
                    remarks: Vec::new(),
                    key: None,
                });
            }
        }
    }

    pub(super) fn path(self) -> String {
        format!("processes/{}/actions", self.id)
    }

    pub(super) fn start(self, request: ActionRequest) {
        let (action, now) = (request.action, js_sys::Date::now());
        let (last_action, last_time) = self.last_sent.get_value();
        let is_repeat =
            untrack(|| self.is_sending(action)) || (action == last_action && now - last_time < REPEAT_MILLISECONDS);
        if is_repeat && !action.asks() {
            return;
        }
        self.last_sent.set_value((action, now));
        self.from_log.set(Vec::new());
        self.answers.set(Vec::new());
        self.sending.write().push(action);
        // A command of JupyterLab's palette leaves the focus in the notebook.
        if document().active_element().is_some_and(|it| it.matches(".vramscope button, .vramscope summary") == Ok(true))
        {
            self.pressed.notify();
        }
        spawn_local(async move {
            let answer = api::call(self.store, Method::POST, &self.path(), serde_json::to_string(&request).ok()).await;
            if self.sending.try_update(|sending| sending.retain(|other| *other != action)).is_some() {
                self.take(action, answer);
                self.refresh.notify();
            }
        });
    }

    pub(super) fn refuse(self, action: ActionKind, why: Problem) {
        self.answers.set(Vec::new());
        self.take(action, Err(why));
    }

    pub(super) fn cancel(self, Waiting { id, action, .. }: Waiting) {
        spawn_local(async move {
            let answer = api::call(self.store, Method::DELETE, &format!("actions/{id}"), None).await;
            if self.unfinished.try_update_value(|unfinished| unfinished.remove(&id)).is_some() {
                self.take(action, answer);
                self.refresh.notify();
            }
        });
    }

    pub(super) fn dismiss(self, ended: &Ended) {
        if let Some((storage, key)) = tab_storage().zip(ended.key.as_ref()) {
            let _ = storage.set_item(key, "");
        }
        for list in [self.from_log, self.answers] {
            list.write().retain(|other| other != ended);
        }
    }

    pub(super) fn is_sending(self, action: ActionKind) -> bool {
        self.sending.read().contains(&action)
    }

    /// An action that has begun, and does not wait.
    pub(super) fn running(self) -> Option<ActionKind> {
        let (log, waiting) = (self.log.read(), self.waiting.read());
        let runs = |entry: &&Logged| {
            entry.state == ActionState::Running && waiting.iter().all(|one| entry.id.as_ref() != Some(&one.id))
        };
        self.sending.read().first().copied().or(log.iter().find(runs).map(|entry| entry.action))
    }

    pub fn shows_result(self) -> bool {
        !self.from_log.read().is_empty() || !self.answers.read().is_empty()
    }

    /// Latest first.
    pub(super) fn ended(self) -> Vec<Ended> {
        let mut ended = self.from_log.get();
        let is_new = |answer: &Ended| self.from_log.read().iter().all(|other| other.account != answer.account);
        ended.extend(self.answers.get().into_iter().filter(is_new));
        // What an action achieved, such as being awake, ended with the process.
        ended.retain(|one| !self.is_gone.get() || one.action == ActionKind::Kill || one.account.class() != "done");
        ended.sort_by(|a, b| b.time.total_cmp(&a.time));
        ended
    }

    /// Whether a waiting action has that holder or part on its list already.
    pub fn will_take(self, action: ActionKind, target: &str) -> bool {
        let waiting = self.waiting.read();
        let mut losses = waiting.iter().filter(|one| one.action == action).flat_map(|one| self.losses(one));
        losses.any(|loss| loss.id == HolderId::from(target) || loss.id == HolderId::Part(target.into()))
    }

    /// What a waiting action will take. It is empty for a token that may not see variables' names.
    pub fn losses(self, waiting: &Waiting) -> Vec<Loss> {
        self.plans.read().iter().find(|plan| plan.id == waiting.id).map_or(Vec::new(), |plan| plan.losses.clone())
    }
}
