//! The buttons, the question before any loss, the wait, and the result.

use std::time::Duration;

use gloo_net::http::Method;
use gloo_timers::future::sleep;
use leptos::{html, prelude::*, task::spawn_local};
use vramscope_analysis::actions::{ActionInfo, Offered};
use vramscope_protocol::{
    action::{Action, ActionRequest, ActionState, Step, Waiting},
    action_kind::ActionKind,
    problem::{Problem, Result},
    text::{maybe_size, size},
};
use vramscope_render::action::{ActionText, StepLabel, StepText};

use super::{
    common::{prose, warning},
    subject::Subject,
};
use crate::{
    api,
    store::{Connection, Store},
};

const POLL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct Actions {
    store: Store,
    pub subject: Subject,
    /// What is being asked about, and its dry run once that has come.
    question: RwSignal<Option<ActionRequest>>,
    plan: RwSignal<Option<Result<Action>>>,
    /// The last action, and its report so far.
    outcome: RwSignal<Option<(ActionKind, Option<Result<Action>>)>>,
}

impl Actions {
    pub fn new(store: Store, subject: Subject) -> Self {
        Self { store, subject, question: RwSignal::new(None), plan: RwSignal::new(None), outcome: RwSignal::new(None) }
    }

    pub fn is_blocked(self) -> bool {
        let connection = self.store.connection.get();
        connection == Connection::Disconnected
            || (connection == Connection::Live && self.store.host_state.read().hello.read_only)
    }

    pub fn press(self, action: ActionKind, holders: Vec<String>) {
        let device = action.is_done_by_probe().then(|| self.subject.device_ref());
        let request = ActionRequest { action, dry_run: action.asks(), device, holders, plan: None };
        if self.store.connection.get_untracked() == Connection::Replay {
            let refusal = Problem::forbidden("This is a recording. On a live process, the button frees what it says.");
            return self.outcome.set(Some((action, Some(Err(refusal)))));
        }
        if !action.asks() {
            return self.perform(request);
        }
        self.plan.set(None);
        self.question.set(Some(request.clone()));
        spawn_local(async move {
            let plan = self.send(&request, |_| {}).await;
            // The user may have closed this question, and opened another.
            if self.question.try_get_untracked().flatten() == Some(request) {
                self.plan.set(Some(plan));
            }
        });
    }

    fn perform(self, request: ActionRequest) {
        let action = request.action;
        self.outcome.set(Some((action, None)));
        let show = move |report| _ = self.outcome.try_set(Some((action, Some(report))));
        spawn_local(async move { show(self.send(&request, |waiting| show(Ok(waiting.clone()))).await) });
    }

    /// Sends a request and follows it to its end. `on_wait` hears once if it has to wait.
    async fn send(self, request: &ActionRequest, on_wait: impl Fn(&Action)) -> Result<Action> {
        let path = format!("processes/{}/actions", self.subject.process.try_get_untracked().unwrap_or_default().id);
        let mut action: Action =
            api::call(self.store, Method::POST, &path, serde_json::to_string(request).ok()).await?;
        if !action.state.is_over() {
            on_wait(&action);
        }
        while !action.state.is_over() && !self.outcome.is_disposed() {
            sleep(POLL).await;
            match api::get(self.store, &format!("actions/{}", action.id)).await {
                Ok(latest) => action = latest,
                // The action lives in the probe, so it outlasts the server.
                Err(problem) if problem.status >= 500 || problem.is_no_answer() => {}
                Err(problem) => return Err(problem),
            }
        }
        action.error.take().map_or(Ok(action), Err)
    }

    fn cancel(self, Waiting { id, action, .. }: Waiting) {
        spawn_local(async move {
            let report = api::call(self.store, Method::DELETE, &format!("actions/{id}"), None).await;
            self.outcome.try_set(Some((action, Some(report))));
        });
    }
}

#[component]
pub fn Buttons(actions: Actions) -> impl IntoView {
    let subject = actions.subject;
    let is_attached = Memo::new(move |_| subject.process.read().attached);
    let is_parked = Memo::new(move |_| subject.process.read().parked.is_some());
    let applies = move |action: &ActionKind| match action {
        ActionKind::Kill => true,
        ActionKind::Wake => is_parked.get(),
        _ if is_parked.get() => false,
        _ => match action.in_probe().map(|action| action.offered) {
            None => subject.device.is_some() || !action.definition().needs_gpu,
            Some(Offered::OnGpus) => is_attached.get() && subject.device.is_some(),
            Some(Offered::OnEveryDevice) => is_attached.get(),
            Some(Offered::ForEachHolder) => false,
        },
    };
    // The least drastic button that frees all that can be had for nothing.
    let best = Memo::new(move |_| {
        let [cached, reclaimed] =
            [ActionKind::EmptyCache, ActionKind::Reclaim].map(|action| subject.predicted(action).unwrap_or(0));
        (cached.max(reclaimed) > 0).then_some(if reclaimed > cached {
            ActionKind::Reclaim
        } else {
            ActionKind::EmptyCache
        })
    });
    let button = move |action: ActionKind| {
        let figure = move || match subject.predicted(action) {
            Some(bytes) => size(bytes),
            None if action == ActionKind::Kill => "the process".into(),
            None if subject.is_searching.get() => "…".into(),
            None => "unknown".into(),
        };
        view! {
            <button
                class:primary=move || best.get() == Some(action) || action == ActionKind::Wake
                class:danger=action == ActionKind::Kill
                title=action.summary()
                disabled=move || actions.is_blocked()
                on:click=move |_| actions.press(action, Vec::new())
            >
                {action.label()}<small>{figure}</small>
            </button>
        }
    };
    view! { <div class="buttons">{move || ActionKind::ALL.into_iter().filter(applies).map(button).collect_view()}</div> }
}

fn figures(rows: impl Iterator<Item = (String, AnyView)>) -> AnyView {
    view! { <dl class="figures">{rows.map(|(figure, what)| view! { <dt>{figure}</dt><dd>{what}</dd> }).collect_view()}</dl> }.into_any()
}

fn steps(report: &Action) -> AnyView {
    let row = |step: &Step| {
        let remark = step.remark().map(|text| view! { <small>{text}</small> });
        (step.figure(), view! { {step.step.label()}{remark} }.into_any())
    };
    figures(report.steps.iter().filter(|step| step.is_worth_showing()).map(row))
}

fn notes(report: &Action) -> impl IntoView + use<> {
    report.notes.iter().map(|note| view! { <p class="aside">{prose(note)}</p> }).collect_view()
}

#[component]
pub fn Question(actions: Actions) -> impl IntoView {
    let Actions { question, plan, subject, .. } = actions;
    let dialog = NodeRef::<html::Dialog>::new();
    Effect::new(move || match (dialog.get(), question.read().is_some()) {
        (Some(dialog), true) if !dialog.open() => _ = dialog.show_modal(),
        (Some(dialog), false) => dialog.close(),
        _ => {}
    });
    let action = move || question.read().as_ref().map(|request| request.action).unwrap_or_default();
    let body = move || {
        match plan.get() {
        None => view! { <p class="aside" role="status">"Working out what would be freed, and what lost…"</p> }.into_any(),
        Some(Err(problem)) => warning(&problem.detail).into_any(),
        Some(Ok(plan)) => view! {
            <p class="verdict">{plan.headline()}</p>
            {steps(&plan)}
            <h3>{if plan.losses.is_empty() { "Nothing will be lost" } else { "You will lose" }}</h3>
            <div class="losses">{figures(plan.losses.iter().map(|loss| (maybe_size(loss.size_bytes), loss.what.clone().into_any())))}</div>
            {notes(&plan)}
        }
        .into_any(),
    }
    };
    let agree = move |_| {
        if let (Some(request), Some(Ok(plan))) = (question.get(), plan.get()) {
            question.set(None);
            actions.perform(ActionRequest { dry_run: false, plan: Some(plan.id), ..request });
        }
    };
    let is_drastic = move || action().definition().is_drastic;
    view! {
        <dialog node_ref=dialog aria-labelledby="question" on:close=move |_| question.set(None)>
            <h2 id="question">{move || format!("{}: {}", action().label(), subject.process.read().name)}</h2>
            <p class="aside">{move || format!("{}.", action().summary())}</p>
            {body}
            <footer>
                <button autofocus on:click=move |_| question.set(None)>"Cancel"</button>
                <button class="primary" class:danger=is_drastic disabled=move || !matches!(*plan.read(), Some(Ok(_))) on:click=agree>
                    {move || action().label()}
                </button>
            </footer>
        </dialog>
    }
}

#[component]
pub fn Outcome(actions: Actions) -> impl IntoView {
    let waiting = Memo::new(move |_| actions.subject.process.read().waiting.clone());
    let wait = move |waiting: Waiting| {
        let text = format!("{} waits for {}.", waiting.action.label(), waiting.waiting_for);
        let cancel = move |_| actions.cancel(waiting.clone());
        view! { <p class="notice waiting" role="status">{text}<button disabled=move || actions.is_blocked() on:click=cancel>"Cancel"</button></p> }
    };
    let outcome = move || {
        let (action, report) = actions.outcome.get()?;
        let (class, body) = match report {
            // The process's own list shows that it waits.
            Some(Ok(report)) if report.waiting_for.is_some() => return None,
            None => ("", view! { <p class="verdict">{format!("{} is running…", action.label())}</p> }.into_any()),
            Some(Err(problem)) => ("failed", view! { <p class="verdict">{prose(&problem.detail)}</p> }.into_any()),
            Some(Ok(report)) if report.state != ActionState::Done => {
                ("", view! { <p class="verdict">{report.headline()}</p> }.into_any())
            }
            Some(Ok(report)) => {
                let remaining = report
                    .remaining
                    .iter()
                    .map(|h| (size(h.retained_bytes), view! { <code>{h.path.clone()}</code> }.into_any()));
                let remaining = (!report.remaining.is_empty())
                    .then(|| view! { <div><h3>"Still held by"</h3>{figures(remaining)}</div> });
                let body = view! {
                    <p class="verdict">{report.headline()}</p>
                    <div class="columns"><div><h3>{action.label()}</h3>{steps(&report)}</div>{remaining}</div>
                    {notes(&report)}
                };
                (if report.skipped.is_some() { "failed" } else { "done" }, body.into_any())
            }
        };
        Some(view! {
            <section class=format!("card outcome {class}") role="status">
                {body}
                <button class="close" aria-label="Dismiss" on:click=move |_| actions.outcome.set(None)>"×"</button>
            </section>
        })
    };
    view! { {move || waiting.get().into_iter().map(wait).collect_view()}{outcome} }
}
