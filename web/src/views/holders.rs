//! The holders as a tree. Selecting one opens it, and lights up its blocks on the map.

use leptos::prelude::*;
use vramscope_analysis::{
    actions::ActionInfo,
    plans::advice::{drop_warning, remedy},
};
use vramscope_protocol::{
    action::Waiting,
    action_kind::ActionKind,
    holder::{Holder, HolderKind, Loss, Part, Remedy},
    text::{change, count, size},
};
use vramscope_render::holders::{HolderText, PartText, fold};

use super::{
    actions::Actions,
    common::{Empty, as_of, once, prose, show_more, warning},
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
    let age = move || match (subject.is_searching.get(), subject.holders.get()) {
        (true, _) => "Searching…".into(),
        (_, found) => found.and_then(|found| as_of(found.time, store.now.get())).unwrap_or_default(),
    };
    let trouble = move || {
        let incomplete = || Some(format!("The search stopped short. {}", subject.holders.get()?.incomplete.as_ref()?));
        let text = subject.search_error.get().map(|problem| problem.detail).or_else(incomplete)?;
        Some(warning(&text))
    };
    let nothing = move || match subject.holders.get() {
        Some(found) if found.holders.is_empty() => Some(
            view! { <Empty title="Nothing is in use" text=if subject.is_on_gpu() { "No tensor or array is alive in GPU memory here." } else { "No tensor or array is alive on the CPU." } /> },
        ),
        None if !is_live() => Some(
            view! { <Empty title="No holders at this moment" text="`vramscope record --holders` records them after each cell." /> },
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
fn HolderRow(actions: Actions, id: String, selected: Memo<Option<String>>) -> impl IntoView {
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
        shared.into_iter().chain(growth).map(|text| view! { <span class="tag">{text}</span> }).collect_view()
    };
    let pending = Memo::new(move |_| {
        let concerns =
            |waiting: &Waiting| actions.progress.losses(waiting).iter().any(|loss| is_within(loss, &holder.read()));
        actions.progress.waiting.get().into_iter().find(concerns).map(|waiting| waiting.action)
    });
    let mark = move || {
        pending.get().map(|action| view! { <span class="tag alarm">{format!("{} is waiting", action.label())}</span> })
    };
    // A best remedy that is further down has its button on its own row, and in the sentence above.
    let first_remedy = move || {
        let is_offered = |remedy: &&Remedy| remedy.action == ActionKind::Clear && remedy.keeps_weights;
        holder.read().remedies.iter().find(is_offered).cloned()
    };
    let button = move |action: ActionKind, applies: fn(&Holder) -> bool| {
        let label = move || format!("{} {}", action.label(), holder.read().name);
        // Its path may show a part, which has a button of its own.
        let scope = move || holder.read().best_remedy.is_some().then_some(" all");
        let press = once(move || actions.press(action, vec![id.get_value()]));
        view! { <button class:absent=move || !applies(&holder.read()) aria-label=label title=action.summary() disabled=move || actions.is_blocked() || actions.progress.will_take(action, &id.read_value()) on:click=press>{action.label()}{scope}</button>
        }
    };
    view! {
        <li class:open=is_open class:pending=move || pending.get().is_some()>
            <div class="line">
                <button class="pick" aria-expanded=move || is_open().to_string() on:click=toggle>
                    <b>{move || holder.read().figure()}</b>
                    <span class="what"><span><code>{move || holder.read().path.clone()}</code>{asides}{mark}</span><i style:width=share /></span>
                </button>
                <div class="ways">
                    {move || first_remedy().map(|remedy| remedy_button(actions, remedy))}
                    {subject.is_on_gpu().then(|| button(ActionKind::Offload, |holder| holder.offloadable))}
                    {button(ActionKind::Drop, |holder| holder.droppable)}
                </div>
            </div>
            {move || is_open().then(|| details(actions, holder.get()))}
        </li>
    }
}

/// Whether the loss is of that holder, or of a part of it.
fn is_within(loss: &Loss, holder: &Holder) -> bool {
    let is_below = |part: &str| {
        let mut rests = [&holder.id, &holder.name].into_iter().filter_map(|root| part.strip_prefix(root.as_str()));
        rests.any(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
    };
    loss.id == holder.id || loss.id.strip_prefix("part:").is_some_and(is_below)
}

fn details(actions: Actions, holder: Holder) -> impl IntoView {
    let shapes =
        holder.shapes.iter().map(|shape| view! { <span class="tag">{shape.to_string()}</span> }).collect_view();
    let tensors = (holder.tensor_count > 0)
        .then(|| view! { <p class="aside shapes">{count(holder.tensor_count, "tensor")}{shapes}</p> });
    let is_sent = matches!(holder.kind, HolderKind::Shared | HolderKind::NoObject) && !holder.receivers.is_empty();
    let receivers = is_sent.then(|| view! { <p>{prose(&remedy(&holder, ""))}</p> });
    let losses = drop_warning(&holder).map(|text| view! { <p class="aside">"If you drop it:"{text}</p> });
    view! {
        <div class="details">
            {holder.why.map(|why| view! { <p>{prose(&why)}</p> })}
            {receivers}
            {parts(actions, holder.parts, &holder.name, true)}
            {holder.full_path.map(|path| view! { <p class="aside">"In full: "<code>{path}</code></p> })}
            {tensors}
            {losses}
            {holder.prevention.map(|line| view! { <p class="aside">"To prevent it: "<code>{line}</code></p> })}
        </div>
    }
}

pub fn remedy_button(actions: Actions, remedy: Remedy) -> impl IntoView {
    let Remedy { action, part, size_bytes, .. } = remedy;
    let label = format!("{} {part}", action.label());
    let title = format!("{label}, which frees {}", size(size_bytes));
    let id = format!("part:{part}");
    let press = once(move || actions.press(action, vec![part.clone()]));
    view! { <button aria-label=label title=title disabled=move || actions.is_blocked() || actions.progress.will_take(action, &id) on:click=press>{action.label()}</button> }
}

/// Each part is shown from where its parent's path ends.
fn parts(actions: Actions, all: Vec<Part>, above: &str, is_top: bool) -> AnyView {
    let part = |part: Part| {
        let alone = part.alone().map(|text| view! { <span class="tag" title="What freeing only this returns. The rest is shared.">{text}</span> });
        let Part { path, size_bytes, count, parts: below, remedies, .. } = part;
        let own = path
            .strip_prefix(above)
            .filter(|rest| rest.starts_with([' ', '.', '[']))
            .unwrap_or(&path)
            .trim()
            .to_owned();
        let count = (count > 1).then(|| view! { <small>{format!("× {count}")}</small> });
        let buttons = remedies.into_iter().map(|remedy| remedy_button(actions, remedy)).collect_view();
        let line = view! {
            <span class="part"><b>{size(size_bytes)}</b><span><code>{own}</code>{count}{alone}</span></span>
            <span class="remedies">{buttons}</span>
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
