//! A process's buttons, each with what it would free: the recommended one, Empty cache, Reset, and a menu of the rest.

use leptos::{ev, html, prelude::*};
use vramscope_analysis::actions::{ActionInfo, Offered};
use vramscope_protocol::{action_kind::ActionKind, text::size};
use vramscope_render::{
    headline::gain,
    holders::{DELETING, MOVING, SAFE, menu_heading},
};
use wasm_bindgen::JsCast;
use web_sys::EventTarget;

use super::control::Actions;
use crate::{
    store::store,
    views::common::{once, prose},
};

/// People come looking for these, so they are never in the menu.
const IN_SIGHT: [ActionKind; 2] = [ActionKind::EmptyCache, ActionKind::Reset];

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Recommended,
    InSight,
    Menu,
}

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
    let best = Memo::new(move |_| match is_parked.get() {
        // A process that waits for room wakes as soon as it can.
        true => subject.process.read().held_call().is_none().then_some((ActionKind::Wake, None)),
        false => subject.headline().recommended.map(|offer| (offer.action, offer.part)),
    });
    let is_other = move |action: &ActionKind| applies(action) && best.get() != Some((*action, None));
    let button = move |action: ActionKind, part: Option<String>, place: Place| {
        let recommended = move || subject.headline().recommended.filter(|_| place == Place::Recommended);
        let figure = move || match recommended().as_ref().map(gain).or_else(|| subject.predicted(action).map(size)) {
            Some(figure) => figure,
            None if action == ActionKind::Kill => "the process".into(),
            None if subject.is_searching.get() => "…".into(),
            None => "unknown".into(),
        };
        let title =
            part.as_ref().map_or(action.summary().replace('`', ""), |part| format!("{} {part}", action.label()));
        let remark = match place {
            Place::Menu => {
                Some(view! { <span class="aside" aria-hidden="true">{prose(action.summary())}</span> }.into_any())
            }
            _ => action.is_deleting().then(|| view! { <span class="badge">"deletes"</span> }.into_any()),
        };
        view! {
            <button
                class:primary=place == Place::Recommended
                title=title
                disabled=move || actions.is_blocked() || actions.progress.is_sending(action)
                on:click=once(move || actions.press(action, Vec::from_iter(part.clone())))
            >
                {action.label()}" "<small>{figure}</small>{remark}
            </button>
        }
    };
    let in_sight = Memo::new(move |_| IN_SIGHT.into_iter().filter(is_other).collect::<Vec<_>>());
    let group = move |title: &'static str| {
        let is_own = move |action: &ActionKind| menu_heading(*action) == title && !IN_SIGHT.contains(action);
        let own = Memo::new(move |_| ActionKind::ALL.into_iter().filter(is_own).filter(is_other).collect::<Vec<_>>());
        view! {
            <Show when=move || !own.read().is_empty()>
                <fieldset class:moving=title == MOVING class:deleting=title == DELETING>
                    <legend>{title}</legend>
                    <For each=move || own.get() key=|action| action.command() children=move |action| button(action, None, Place::Menu) />
                </fieldset>
            </Show>
        }
    };
    view! {
        <div class="buttons">
            {move || best.get().map(|(action, part)| button(action, part, Place::Recommended))}
            <For each=move || in_sight.get() key=|action| action.command() children=move |action| button(action, None, Place::InSight) />
            <Menu>{[SAFE, MOVING, DELETING].map(group)}</Menu>
        </div>
    }
}

/// It closes on a choice, on Escape, and when the user clicks or tabs elsewhere.
#[component]
fn Menu(children: Children) -> impl IntoView {
    let (menu, opener) = (NodeRef::<html::Details>::new(), NodeRef::<html::Summary>::new());
    // The focus also leaves while the menu is being removed, when `menu` is gone already.
    let close = move || menu.try_get_untracked().flatten().into_iter().for_each(|menu| menu.set_open(false));
    let dismiss = move || {
        close();
        opener.get_untracked().into_iter().for_each(|opener| _ = opener.focus());
    };
    let is_outside = move |target: Option<EventTarget>| {
        target.zip(menu.try_get_untracked().flatten()).is_some_and(|(target, menu)| !menu.contains(target.dyn_ref()))
    };
    let listener = window_event_listener(ev::click, move |event| {
        if is_outside(event.target()) {
            close();
        }
    });
    on_cleanup(move || listener.remove());
    let on_key = move |event: ev::KeyboardEvent| {
        if event.key() == "Escape" {
            dismiss();
        }
    };
    let on_focus_out = move |event: ev::FocusEvent| {
        if is_outside(event.related_target()) {
            close();
        }
    };
    view! {
        <details class="menu" node_ref=menu on:keydown=on_key on:focusout=on_focus_out>
            <summary node_ref=opener aria-label="More actions">"More"</summary>
            // Before the choice opens its dialog, which gives the focus back to what had it.
            <div on:click:capture=move |_| dismiss()>{children()}</div>
        </details>
    }
}
