//! Turns a press into a question or a request, for the devices that are shown.

use std::time::Duration;

use gloo_net::http::Method;
use gloo_timers::future::sleep;
use leptos::{prelude::*, task::spawn_local};
use vramscope_analysis::actions::{
    ActionInfo, Offered,
    flow::{Consent, agreed},
};
use vramscope_protocol::{
    action::{Action, ActionRequest},
    action_kind::ActionKind,
    problem::{Problem, Result},
};

use super::progress::Progress;
use crate::{
    api,
    store::{Connection, Store},
    views::subject::Subject,
};

const PLAN_POLL_PERIOD: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct Actions {
    store: Store,
    pub subject: Subject,
    pub progress: Progress,
    /// What is being asked about, and its dry run once that has come.
    pub(super) question: RwSignal<Option<ActionRequest>>,
    pub(super) plan: RwSignal<Option<Result<Action>>>,
}

impl Actions {
    pub fn new(store: Store, subject: Subject, progress: Progress) -> Self {
        let question = RwSignal::new(None::<ActionRequest>);
        let withdraw = move |why: &str| {
            if let Some(ActionRequest { action, .. }) = question.try_update(Option::take).flatten() {
                progress.refuse(action, Problem::refused(format!("{} was not run. {why}", action.label())));
            }
        };
        // The view is replaced when the process first uses a GPU, and the confirmation was about other memory.
        on_cleanup(move || withdraw("The devices that the process uses have changed. Choose the action again."));
        Effect::new(move || {
            if subject.is_gone.get() {
                withdraw("The process ended before you confirmed.");
            }
        });
        Self { store, subject, progress, question, plan: RwSignal::new(None) }
    }

    pub fn is_blocked(self) -> bool {
        self.store.is_blocked()
    }

    /// For a command of the palette, which is there even where its button is not.
    pub fn command(self, action: ActionKind) {
        let process = self.subject.process.get();
        let needs_gpu =
            action.definition().needs_gpu || action.in_probe().is_some_and(|it| it.offered == Offered::OnGpus);
        let why_not = match action {
            ActionKind::Wake if process.parked.is_none() => "The process is not parked.",
            _ if action.is_done_by_probe() && process.lacks_probe() && process.parked.is_none() => {
                "The process has no probe. Press Attach first."
            }
            _ if !needs_gpu || self.subject.is_on_gpu() || process.parked.is_some() => {
                return self.press(action, Vec::new());
            }
            _ if process.memory.is_empty() => "The process holds no GPU memory.",
            _ => "The CPU is selected. Choose a GPU above.",
        };
        self.progress.refuse(action, Problem::refused(format!("{} was not run. {why_not}", action.label())));
    }

    pub fn press(self, action: ActionKind, holders: Vec<String>) {
        let device = self.subject.scope.device().filter(|_| action.is_done_by_probe());
        let request = ActionRequest { action, device, holders, ..ActionRequest::default() };
        let request = Consent::Clicked.first(request, self.subject.process.read_untracked().is_running_rank());
        if self.store.connection.get_untracked() == Connection::Replay {
            let refusal =
                Problem::forbidden("This is a recording. On a live process, the button frees the amount shown.");
            return self.progress.refuse(action, refusal);
        }
        if !request.dry_run {
            return self.progress.start(request);
        }
        self.plan.set(None);
        self.question.set(Some(request.clone()));
        let path = self.progress.path();
        spawn_local(async move {
            let plan = self.dry_run(&path, &request).await;
            // The user may have closed this question, and opened another.
            if self.question.try_get_untracked().flatten() == Some(request) {
                self.plan.set(Some(plan));
            }
        });
    }

    pub(super) fn agree(self) {
        if let (Some(request), Some(Ok(plan))) = (self.question.get_untracked(), self.plan.get_untracked()) {
            self.question.set(None);
            self.progress.start(agreed(request, &plan));
        }
    }

    async fn dry_run(self, path: &str, request: &ActionRequest) -> Result<Action> {
        let mut plan: Action = api::call(self.store, Method::POST, path, serde_json::to_string(request).ok()).await?;
        while !plan.state.is_over() && self.question.try_get_untracked().flatten().is_some() {
            sleep(PLAN_POLL_PERIOD).await;
            match api::get(self.store, &format!("actions/{}", plan.id)).await {
                Ok(latest) => plan = latest,
                // The dry run lives in the probe, so it outlasts the server.
                Err(problem) if problem.status >= 500 || problem.is_no_answer() => {}
                Err(problem) => return Err(problem),
            }
        }
        plan.error.take().map_or(Ok(plan), Err)
    }
}
