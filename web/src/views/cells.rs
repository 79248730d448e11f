//! The cells that moved most memory. A click goes to the cell or, outside JupyterLab, to its place on the timeline.

use leptos::prelude::*;
use vramscope_analysis::ledger::cell::ranked;
use vramscope_protocol::event::{CellMemory, EventKind};
use vramscope_render::event::{CellText, EventText};

use super::{common::show_more, subject::Subject};
use crate::{lab::Sidebar, store::store};

/// Cells that are listed at first, and added by each "Show more".
const PAGE: usize = 5;

#[component]
pub fn Cells(subject: Subject, device: u32) -> impl IntoView {
    let store = store();
    let sidebar = use_context::<Sidebar>();
    let limit = RwSignal::new(PAGE);
    let id = subject.process.read_untracked().id;
    let cells = Memo::new(move |_| {
        let (host_state, ledger) = (store.host_state.read(), subject.ledger(device));
        let own = host_state.events.iter().filter(|event| event.process == id).map(|event| &event.what);
        let all = ledger.map_or(Vec::new(), |ledger| ranked(own, &ledger.uuid));
        let shown: Vec<_> =
            all.iter().take(limit.get()).map(|(cell, memory)| ((*cell).clone(), (*memory).clone())).collect();
        (all.len() - shown.len(), shown)
    });
    let go = move |cell: &EventKind| match (sidebar, cell) {
        (Some(sidebar), _) => sidebar.show_cell(cell),
        (None, EventKind::Cell { start, .. }) => {
            let end =
                store.host_state.read().events.iter().find(|event| event.what == *cell).map_or(*start, |e| e.time);
            let margin = ((end - start) / 4.0).max(1.0);
            store
                .route
                .update(|route| (route.span, route.end) = (Some(end - start + 2.0 * margin), Some(end + margin)));
        }
        _ => {}
    };
    let line = move |(cell, memory): (EventKind, CellMemory)| {
        let label = cell.label();
        let source = sidebar.and_then(|sidebar| sidebar.first_line(&cell));
        let why = if memory.peak_is_sampled { "Sampled: the true peak may have been higher" } else { "Exact" };
        view! {
            <li>
                <button on:click=move |_| go(&cell)>
                    <span>{label}</span>
                    <b>{memory.change()}</b>
                    <b title=why>{memory.peak()}</b>
                    {source.map(|source| view! { <code>{source}</code> })}
                </button>
            </li>
        }
    };
    view! {
        <Show when=move || !cells.read().1.is_empty()>
            <section class="card cells">
                <header><h2>"Cells"{move || (subject.devices.read().len() > 1).then(|| format!(" on GPU {device}"))}</h2><small>"Change"</small><small>"Peak"</small></header>
                <ul class="rows">{move || cells.get().1.into_iter().map(line).collect_view()}</ul>
                <p class="aside">
                    "The figures count only memory in use."
                    {move || cells.read().1.iter().any(|(_, memory)| memory.peak_is_sampled).then_some(" ≥ marks a peak that was only sampled.")}
                </p>
                {show_more(limit, 4 * PAGE, Signal::derive(move || cells.read().0))}
            </section>
        </Show>
    }
}
