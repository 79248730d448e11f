//! The owners of a process's memory, which add up to its total, and those of its pinned host memory.

use std::time::Duration;

use gloo_timers::future::sleep;
use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use plotters::style::RGBColor;
use vramscope_protocol::{
    ledger::Row,
    owner::{Owner, Owners},
    problem::Result,
    text::{maybe_size, size},
};
use vramscope_render::{
    ledger::RowStyle,
    owners::{PINNED, since},
};

use super::{
    common::{prose, show_more, tips, warning},
    subject::Subject,
};
use crate::{
    api,
    charts::{WHOLE, colour, css, swatch},
    store::{Connection, Store, store},
};

/// They are fetched at most this often, and only when a total has moved or a cell has ended.
const PERIOD: Duration = Duration::from_secs(1);
/// Owners that are listed at first in each row.
const PAGE: usize = 5;
/// Their memory is in use, cached or stranded.
const POOLS: &str = "Libraries' pools";

async fn keep_fetched(store: Store, subject: Subject, fetched: RwSignal<Option<Result<Owners>>>) {
    let (path, mut seen) = (format!("processes/{}/owners", subject.process.read_untracked().id), None);
    loop {
        let totals: Vec<_> = subject.ledgers.read_untracked().iter().map(|ledger| ledger.total_bytes).collect();
        let now = Some((totals, subject.holders.read_untracked().as_ref().map(|found| found.time)));
        if store.connection.get_untracked() == Connection::Live && now != seen {
            let answer = api::get::<Owners>(store, &path).await;
            seen = now.filter(|_| answer.as_ref().err().is_none_or(|problem| !problem.is_no_answer()));
            fetched.set(Some(answer));
        }
        sleep(PERIOD).await;
    }
}

#[component]
pub fn OwnerList(subject: Subject) -> impl IntoView {
    let (store, id) = (store(), subject.process.read_untracked().id);
    let fetched = RwSignal::new(None);
    spawn(keep_fetched(store, subject, fetched));
    let recorded = Memo::new(move |_| store.host_state.read().owners.get(&id).map(|found| found.time));
    let found = Memo::new(move |_| match recorded.get() {
        Some(_) => store.host_state.read_untracked().owners.get(&id).cloned(),
        None => fetched.get()?.ok(),
    });
    let on_gpu = move |device: u32| {
        let part =
            Memo::new(move |_| found.read().as_ref()?.devices.iter().find(|part| part.device == device).cloned());
        let inside = move |row: Option<Row>| {
            let own = move || part.get().into_iter().flat_map(|part| part.owners).filter(|it| it.row == row).collect();
            group(
                row.map_or(POOLS, |row| row.label()).into(),
                row.map_or(WHOLE, colour),
                Memo::new(move |_| own()),
                move || part.read().as_ref()?.total_bytes,
            )
        };
        let unnamed = move || {
            let part = part.get().filter(|part| part.unnamed_bytes != Some(0))?;
            Some(view! {
                <h3>"Owner unknown"<small>{maybe_size(part.unnamed_bytes)}</small></h3>
                <p class="aside">{prose(&part.unnamed_reason.unwrap_or_default())}</p>
            })
        };
        view! {
            <Show when=move || subject.devices.read().len() != 1><h3 class="gpu">{format!("GPU {device}")}<small>{move || maybe_size(part.read().as_ref().and_then(|it| it.total_bytes))}</small></h3></Show>
            {[None, Some(Row::Unclaimed), Some(Row::Context)].map(inside)}
            {unnamed}
        }
    };
    let pinned = Memo::new(move |_| found.get().map(|found| found.pinned_host).unwrap_or_default());
    let total = move || {
        let found = found.get()?;
        let parts = found.devices.iter().filter(|part| subject.scope.covers(part.device));
        Some(format!("{} in total", size(parts.map(|part| part.total_bytes).sum::<Option<u64>>()?)))
    };
    let trouble = move || Some(warning(&fetched.get()?.err()?.detail));
    view! {
        <Show when=move || found.read().is_some() || fetched.read().is_some()>
            <section class="card owners">
                <header><h2>"Owners"</h2><small class="total">{total}</small></header>
                {trouble}
                <For each=move || subject.devices.get() key=|device| *device children=on_gpu />
                {group(format!("{PINNED}, on no GPU"), WHOLE, pinned, || None)}
            </section>
        </Show>
    }
}

/// Rows are keyed, so that one which is open stays so while its figure changes. A full bar is `whole`, or else the group.
fn group(
    title: String,
    fill: RGBColor,
    owners: Memo<Vec<Owner>>,
    whole: impl Fn() -> Option<u64> + Copy + Send + Sync + 'static,
) -> impl IntoView {
    let limit = RwSignal::new(PAGE);
    let total = move || owners.read().iter().map(|owner| owner.size_bytes).sum::<u64>();
    let keys =
        move || owners.read().iter().take(limit.get()).map(|it| (it.name.clone(), it.purpose)).collect::<Vec<_>>();
    let row = move |key: (String, _)| {
        let owner = Memo::new(move |_| {
            owners.read().iter().find(|it| (&it.name, it.purpose) == (&key.0, key.1)).cloned().unwrap_or_default()
        });
        let share = move || {
            format!("{:.1}%", 100.0 * owner.read().size_bytes as f64 / whole().unwrap_or_else(total).max(1) as f64)
        };
        view! {
            <details>
                <summary>
                    <b>{move || size(owner.read().size_bytes)}</b>
                    <span class="what">
                        <span>{move || owner.get().label}" "<span class="aside">{move || since(&owner.read()).map(|text| prose(&text))}</span></span>
                        <i style:width=share style:background=css(fill) />
                    </span>
                </summary>
                <p>{move || prose(&owner.read().why)}" "{move || tips(&owner.read().advice.to_tips())}</p>
            </details>
        }
    };
    view! {
        <Show when=move || !owners.read().is_empty()>
            <h3>{swatch(fill)}{title.clone()}<small>{move || size(total())}</small></h3>
            <For each=keys key=Clone::clone children=row />
            {show_more(limit, 4 * PAGE, Signal::derive(move || owners.read().len().saturating_sub(limit.get())))}
        </Show>
    }
}
