//! The holders as a tree. Selecting one opens it, and lights up its blocks on the map.

use leptos::prelude::*;
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::{
    action::Waiting,
    action_kind::ActionKind,
    holder::{Holder, Loss, Part},
    holder_id::HolderId,
    text::{change, count, size},
};
use vramscope_render::holders::{DELETING, HolderText, PartText, fold, name_receivers};

use super::{
    actions::Actions,
    common::{Empty, once, prose, show_more, warning},
};
use crate::store::{Connection, store};

/// Holders that are listed at first, and added by each "Show more".
const PAGE: usize = 8;

#[component]
pub fn HolderTree(actions: Actions) -> impl IntoView {
    let (store, subject) = (store(), actions.subject);
    let limit = RwSignal::new(PAGE);
    let selected = Memo::new(move |_| store.route.read().holder.clone());
    let shown = Memo::new(move |_| {
        let found = subject.holders.get().unwrap_or_default();
        let (listed, rest) = fold(&found.holders, limit.get(), limit.get() > PAGE);
        let chosen = rest.into_iter().filter(|holder| selected.read().as_ref() == Some(&holder.id));
        listed.into_iter().chain(chosen).map(|holder| holder.id.clone()).collect::<Vec<_>>()
    });
    let hidden = move || {
        subject.holders.read().as_ref().map_or(0, |found| found.holders.len().saturating_sub(shown.read().len()))
    };
    let is_live = move || store.connection.get() == Connection::Live;
    let age = move || if subject.is_searching.get() { Some("Searching…".into()) } else { subject.holders_age() };
    let is_outdated = Memo::new(move |_| subject.holders_age().is_some());
    let trouble = move || {
        let incomplete = || Some(format!("The search ended early. {}", subject.holders.get()?.incomplete.as_ref()?));
        let text = subject.search_error.get().map(|problem| problem.detail).or_else(incomplete)?;
        Some(warning(&text))
    };
    let nothing = move || match subject.holders.get() {
        Some(found) if found.holders.is_empty() && is_outdated.get() => Some(
            view! { <Empty title="The last search found nothing" text="The program may have allocated memory since then." /> },
        ),
        Some(found) if found.holders.is_empty() => Some(
            view! { <Empty title="Nothing is in use" text=if subject.is_on_gpu() { "No tensor or array is alive in GPU memory here." } else { "No tensor or array is alive on the CPU." } /> },
        ),
        None if !is_live() => Some(
            view! { <Empty title="No holders at this moment" text="`vramscope record --holders` records holders after each cell, leak or action." /> },
        ),
        _ => None,
    };
    view! {
        <section class="card holders">
            <header>
                <h2>"Holders"</h2>
                <small>{age}</small>
                <Show when=is_live><button on:click=move |_| subject.search.notify()>"Search again"</button></Show>
            </header>
            {trouble}
            {nothing}
            <ul><For each=move || shown.get() key=Clone::clone children=move |id| view! { <HolderRow actions id selected /> } /></ul>
            {show_more(limit, 4 * PAGE, Signal::derive(hidden))}
        </section>
    }
}

#[component]
fn HolderRow(actions: Actions, id: HolderId, selected: Memo<Option<HolderId>>) -> impl IntoView {
    let (store, subject, id) = (store(), actions.subject, StoredValue::new(id));
    let holder = Memo::new(move |_| {
        let found = subject.holders.get().unwrap_or_default();
        found.holders.iter().find(|holder| holder.id == *id.read_value()).cloned().unwrap_or_default()
    });
    let is_open = move || selected.read().as_ref() == Some(&id.read_value());
    let toggle = move |_| store.route.write().holder = (!is_open()).then(|| id.get_value());
    let share = move || {
        let in_use = subject.holders.read().as_ref().map_or(0, |found| found.in_use_bytes).max(1);
        format!("{:.1}%", (100.0 * holder.read().retained_bytes as f64 / in_use as f64).min(100.0))
    };
    let asides = move || {
        let Holder { retained_bytes, reachable_bytes, growth_bytes, .. } = *holder.read();
        let shared = (reachable_bytes > retained_bytes && retained_bytes == 0 && !holder.read().is_unsized())
            .then(|| format!("shares {}", size(reachable_bytes)));
        let growth = growth_bytes.filter(|bytes| *bytes != 0 && bytes.unsigned_abs() != retained_bytes).map(change);
        let tags = shared
            .into_iter()
            .chain(holder.read().swapped())
            .chain(growth)
            .map(|text| view! { <span class="tag">{text}</span> })
            .collect_view();
        (tags, holder.read().safe_gain().map(|text| view! { <span class="tag gain">{text}</span> }))
    };
    let pending = Memo::new(move |_| {
        let concerns =
            |waiting: &Waiting| actions.progress.losses(waiting).iter().any(|loss| is_within(loss, &holder.read()));
        actions.progress.waiting.get().into_iter().find(concerns).map(|waiting| waiting.action)
    });
    let mark = move || {
        pending.get().map(|action| view! { <span class="tag alarm">{format!("{} is waiting", action.label())}</span> })
    };
    // Once the row is open, its parts say the same.
    let main_part = move || {
        let holder = holder.read();
        let (lead, path) =
            holder.place().filter(|_| !is_open() || holder.parts.is_empty() && holder.main_part.is_none())?;
        Some(view! { <small class="main-part">{lead}" "<code>{path.to_owned()}</code></small> })
    };
    view! {
        <li class:open=is_open class:pending=move || pending.get().is_some()>
            <div class="line">
                <button class="pick" aria-expanded=move || is_open().to_string() on:click=toggle>
                    <b>{move || holder.read().figure()}</b>
                    <span class="what"><span><code>{move || holder.read().name.clone()}</code>{asides}{mark}</span><i style:width=share />{main_part}</span>
                </button>
            </div>
            {move || is_open().then(|| details(actions, holder.get()))}
        </li>
    }
}

/// Whether the loss is of that holder, or of a part of it.
fn is_within(loss: &Loss, holder: &Holder) -> bool {
    loss.id == holder.id || loss.part_of.as_ref() == Some(&holder.id)
}

fn details(actions: Actions, holder: Holder) -> impl IntoView {
    let shapes =
        holder.shapes.iter().map(|shape| view! { <span class="tag">{shape.to_string()}</span> }).collect_view();
    let tensors = (holder.tensor_count > 0)
        .then(|| view! { <p class="aside shapes">{count(holder.tensor_count, "tensor")}{shapes}</p> });
    let losses = holder.drop_warning().map(|text| view! { <p class="aside">{text}</p> });
    let whole = |(action, target): (ActionKind, String)| {
        let label = format!("{} {}", action.label(), holder.name);
        action_button(actions, action, target, label.clone(), label)
    };
    let buttons: Vec<_> = holder.deletions().into_iter().map(whole).collect();
    let swaps: Vec<_> = holder.swaps().into_iter().map(whole).collect();
    let swaps = (!swaps.is_empty()).then(|| view! { <div class="ways">{swaps}</div> });
    let ways = (!buttons.is_empty()).then(|| view! { <div class="ways"><small>{DELETING}</small>{buttons}</div> });
    view! {
        <div class="details">
            {holder.why.clone().into_iter().chain(name_receivers(&holder)).map(|why| view! { <p>{prose(&why)}</p> }).collect_view()}
            {parts(actions, holder.top_parts().into_iter().cloned().collect(), "", true)}
            {holder.full_path.map(|path| view! { <p class="aside">"In full: "<code>{path}</code></p> })}
            {tensors}
            {holder.prevention.map(|line| view! { <p class="aside">"To prevent it: "<code>{line}</code></p> })}
            {swaps}
            {ways}
            {losses}
        </div>
    }
}

fn action_button(actions: Actions, action: ActionKind, target: String, text: String, label: String) -> impl IntoView {
    let own = target.clone();
    let is_disabled = move || actions.is_blocked() || actions.progress.will_take(action, &own);
    let press = once(move || actions.press(action, vec![target.clone()]));
    view! { <button class:danger=action.is_deleting() aria-label=label title=action.summary() disabled=is_disabled on:click=press>{text}</button> }
}

/// Each part is shown from where its parent's path ends.
fn parts(actions: Actions, all: Vec<Part>, above: &str, is_top: bool) -> AnyView {
    let part = |part: Part| {
        let alone = part.alone().map(|text| view! { <span class="tag" title="The memory freed by deleting only this row. The rest is shared.">{text}</span> });
        let button = |(action, target): (ActionKind, String)| {
            let label = format!("{} {target}", action.label());
            action_button(actions, action, target, action.label().into(), label)
        };
        let buttons: Vec<_> = part.deletions().into_iter().map(button).collect();
        let swaps = part.swaps().into_iter().map(button).collect_view();
        let heading = buttons.first().map(|_| view! { <small>{DELETING}</small> });
        let Part { path, size_bytes, count, parts: below, .. } = part;
        let own = path
            .strip_prefix(above)
            .filter(|rest| rest.starts_with([' ', '.', '[']))
            .unwrap_or(&path)
            .trim()
            .to_owned();
        let count = (count > 1).then(|| view! { <small>{format!("× {count}")}</small> });
        let line = view! {
            <span class="part"><b>{size(size_bytes)}</b><span><code>{own}</code>{count}{alone}</span></span>
            <span class="remedies">{swaps}{heading}{buttons}</span>
        };
        match below.is_empty() {
            true => view! { <div class="branch">{line}</div> }.into_any(),
            false => {
                let is_open = is_top && below.len() <= 3 && !path.contains(" of ");
                view! { <details open=is_open><summary class="branch">{line}</summary>{parts(actions, below, &path, false)}</details> }.into_any()
            }
        }
    };
    view! { <div class="parts">{all.into_iter().map(part).collect_view()}</div> }.into_any()
}
