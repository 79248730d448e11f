//! The question before an action: what it would free, and what that would cost.

use leptos::{html, prelude::*};
use vramscope_analysis::actions::ActionInfo;
use vramscope_render::action::ActionText;

use super::{
    control::Actions,
    report::{losses, notes, steps},
};
use crate::views::common::{once, prose, warning};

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
    let body = move || match plan.get() {
        None => view! { <p class="aside" role="status">"Calculating what would be freed and lost…"</p> }.into_any(),
        Some(Err(problem)) => warning(&problem.detail).into_any(),
        Some(Ok(plan)) => {
            let title = match (plan.losses.is_empty(), plan.action.definition().destroys) {
                (true, _) if plan.may_hang_ranks => "The job may hang",
                (true, _) => "Nothing will be lost",
                (false, true) => "You will lose",
                (false, false) => "What changes",
            };
            let lost = (!plan.losses.is_empty()).then(|| view! { <div class="losses">{losses(&plan)}</div> });
            view! { <p class="verdict">{plan.headline()}</p>{steps(&plan)}<h3>{title}</h3>{lost}{notes(&plan)} }
                .into_any()
        }
    };
    let title = move || {
        let place = if action().is_done_by_probe() { subject.place() } else { String::new() };
        format!("{}: {}{place}", action().label(), subject.process.read().name)
    };
    let is_risky =
        move || action().definition().is_deleting || matches!(&*plan.read(), Some(Ok(plan)) if plan.may_hang_ranks);
    view! {
        <dialog node_ref=dialog aria-labelledby="question" on:close=move |_| question.set(None)>
            <h2 id="question">{title}</h2>
            <p class="aside">{move || prose(&format!("{}.", action().summary()))}</p>
            {body}
            <footer>
                <button autofocus on:click=move |_| question.set(None)>"Cancel"</button>
                <button class="primary" class:danger=is_risky disabled=move || !matches!(*plan.read(), Some(Ok(_))) on:click=once(move || actions.agree())>
                    {move || action().label()}
                </button>
            </footer>
        </dialog>
    }
}
