//! A process's buttons, each with what it would free.

use leptos::prelude::*;
use vramscope_analysis::actions::{ActionInfo, Offered};
use vramscope_protocol::{action_kind::ActionKind, holder::Offer, text::size};
use vramscope_render::holders::DELETING;

use super::control::Actions;
use crate::{store::store, views::common::once};

#[component]
pub fn Buttons(actions: Actions) -> impl IntoView {
    let (store, subject) = (store(), actions.subject);
    let is_attached = Memo::new(move |_| subject.process.read().attached);
    let is_parked = Memo::new(move |_| subject.process.read().parked.is_some());
    // The driver cannot park a MIG instance or memory in host RAM, and a GPU that uses the host's RAM would gain nothing.
    let can_park = Memo::new(move |_| {
        let (host_state, process) = (store.host_state.read(), subject.process.read());
        let mut used = host_state.devices.iter().filter(|device| process.memory.iter().any(|l| l.uuid == device.uuid));
        let is_in_host_ram = process.memory.iter().any(|ledger| ledger.swapped_bytes.is_some())
            || process.rescue.as_ref().is_some_and(|rescue| rescue.spilled_bytes > 0);
        !is_in_host_ram && used.all(|device| !device.is_split && device.parent.is_none() && !device.shares_host_ram)
    });
    let applies = move |action: &ActionKind| match action {
        ActionKind::Kill => true,
        ActionKind::Wake => is_parked.get(),
        _ if is_parked.get() => false,
        ActionKind::Park if !can_park.get() => false,
        _ => match action.in_probe().map(|action| action.offered) {
            None => subject.is_on_gpu() || !action.definition().needs_gpu,
            Some(Offered::OnGpus) => is_attached.get() && subject.is_on_gpu(),
            Some(Offered::OnEveryDevice) => is_attached.get(),
            Some(Offered::ForEachHolder) => false,
        },
    };
    let best = Memo::new(move |_| subject.headline().recommended.map(|offer| offer.action));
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
                disabled=move || actions.is_blocked() || actions.progress.is_sending(action)
                on:click=once(move || actions.press(action, Vec::new()))
            >
                {action.label()}<small>{figure}</small>
            </button>
        }
    };
    let group = move |is_deleting: bool| {
        let own = ActionKind::ALL.into_iter().filter(move |action| action.is_deleting() == is_deleting);
        own.filter(applies).map(button).collect_view()
    };
    let recommended = Memo::new(move |_| subject.headline().recommended.filter(|_| !is_parked.get()));
    let on_holder = move || {
        let Offer { action, predicted_bytes, part, .. } = recommended.get()?;
        let part = part?;
        let title = format!("{} {part}", action.label());
        Some(view! {
            <button
                class="primary"
                title=title
                disabled=move || actions.is_blocked() || actions.progress.is_sending(action)
                on:click=once(move || actions.press(action, vec![part.clone()]))
            >
                {action.label()}<small>{size(predicted_bytes)}</small>
            </button>
        })
    };
    view! {
        <div class="buttons">
            {on_holder}
            {move || group(false)}
            <fieldset class="deleting"><legend>{DELETING}</legend>{move || group(true)}</fieldset>
        </div>
    }
}
