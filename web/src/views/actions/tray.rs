//! What waits, what runs and what has just ended. It stays on the screen while the view scrolls.

use leptos::{html, prelude::*};
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{Time, action::Waiting, text::clip};
use vramscope_render::headline::as_of;

use super::progress::{Ended, Progress};
use crate::{store::store, views::common::once};

const MAX_NAMES_LENGTH: usize = 120;

/// With `since`, results from before then are left out.
#[component]
pub fn Tray(progress: Progress, #[prop(optional)] since: Time) -> impl IntoView {
    let store = store();
    let running = Memo::new(move |_| progress.running());
    let ended = Memo::new(move |_| progress.ended().into_iter().filter(|one| one.time >= since).collect::<Vec<_>>());
    let wait = move |waiting: Waiting| {
        let (text, waiting) =
            (format!("{} waits for {}.", waiting.action.label(), waiting.waiting_for), StoredValue::new(waiting));
        let names = move || {
            let names: Vec<_> = progress.losses(&waiting.read_value()).into_iter().map(|loss| loss.what).collect();
            clip(&names.join(", "), MAX_NAMES_LENGTH)
        };
        let lead = if waiting.read_value().action.definition().destroys { " You will lose:" } else { " It changes:" };
        view! {
            <p class="notice waiting" role="status">
                <span>{text}{move || (!names().is_empty()).then_some(lead)}<b>{names}</b></span>
                <button disabled=move || store.is_blocked() on:click=once(move || progress.cancel(waiting.get_value()))>"Cancel"</button>
            </p>
        }
    };
    let run = move || {
        let text = format!("{} is running…", running.get()?.label());
        Some(view! { <p class="notice running" role="status">{text}</p> })
    };
    let result = move |ended: Ended| {
        let (time, label, class) =
            (ended.time, ended.action.label(), format!("card outcome {}", ended.account.class()));
        let remarks = ended.remarks.clone();
        view! {
            <section class=class role="status" aria-label=label>
                {ended.account.show(true)}
                <small>{move || remarks.iter().cloned().chain(as_of(time, store.now.get())).collect::<Vec<_>>().join(" · ")}</small>
                <button class="close" aria-label="Dismiss" on:click=move |_| progress.dismiss(&ended)>"×"</button>
            </section>
        }
    };
    // A result from before this view was opened has been scrolled past on purpose.
    let opened = store.now.get_untracked();
    let is_pinned = move || {
        !progress.waiting.read().is_empty()
            || running.get().is_some()
            || ended.read().iter().any(|one| one.time >= opened)
    };
    // The pressed button is disabled and then often removed, which would leave the keyboard nowhere. The frame's delay
    // lets a confirmation close first.
    let tray = NodeRef::<html::Div>::new();
    let focus = move || tray.try_get_untracked().flatten().into_iter().for_each(|tray| _ = tray.focus());
    Effect::watch(move || progress.pressed.track(), move |(), _, _| request_animation_frame(focus), false);
    view! {
        <div class="tray" class:pinned=is_pinned node_ref=tray tabindex="-1">
            <For each=move || progress.waiting.get() key=|one| (one.id.clone(), one.waiting_for.clone()) children=wait />
            {run}
            {move || ended.get().into_iter().map(result).collect_view()}
        </div>
    }
}
