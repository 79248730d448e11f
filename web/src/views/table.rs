//! The table of processes. Ranks and workers stay under their parent in any order.

use std::{cmp::Ordering, collections::BTreeMap};

use leptos::prelude::*;
use vramscope_analysis::families::{Listed, grouped};
use vramscope_protocol::{
    ledger::Row,
    process::Process,
    process_id::ProcessId,
    text::{maybe_size, size},
};
use vramscope_render::{finding::FindingText, ledger::RowStyle};

use super::common::{activity, ledger_bar};
use crate::{charts::named_swatch, store::store};

const DEFAULT_SORT: &str = "memory";
/// Each column's key and title.
const COLUMNS: [(&str, &str); 6] = [
    ("name", "Process"),
    ("user", "User"),
    ("gpu", "GPU"),
    ("idle", "Activity"),
    ("memory", "Memory"),
    ("freeable", "Can be freed"),
];

#[derive(Clone, PartialEq, Eq, Hash)]
enum Line {
    /// A process, and whether it is indented.
    Process(ProcessId, bool),
    Heading(String, String),
}

/// Each column's natural order: names upwards, and figures downwards.
fn compare(key: &str, a: &Process, b: &Process) -> Ordering {
    let freeable = |process: &Process| process.sum(|ledger| ledger.cached_bytes);
    let device = |process: &Process| process.memory.first().map_or(u32::MAX, |ledger| ledger.device);
    match key {
        "name" => (a.name.to_lowercase(), a.rank).cmp(&(b.name.to_lowercase(), b.rank)),
        "user" => a.user.cmp(&b.user),
        "gpu" => device(a).cmp(&device(b)),
        "idle" => a.idle_since.unwrap_or(f64::MAX).total_cmp(&b.idle_since.unwrap_or(f64::MAX)),
        "freeable" => freeable(b).cmp(&freeable(a)),
        _ => b.known_bytes().cmp(&a.known_bytes()),
    }
}

fn lines(processes: &BTreeMap<ProcessId, Process>, sort: &str) -> Vec<Line> {
    let mut sorted: Vec<&Process> = processes.values().collect();
    sorted.sort_by(|a, b| sort.strip_prefix('-').map_or_else(|| compare(sort, a, b), |key| compare(key, b, a)));
    let line = |listed| match listed {
        Listed::Process(process, is_worker) => Line::Process(process.id, is_worker),
        Listed::Heading(name, about) => Line::Heading(name, about),
    };
    grouped(&sorted).into_iter().map(line).collect()
}

#[component]
pub fn ProcessTable() -> impl IntoView {
    let store = store();
    let sort = Memo::new(move |_| store.route.read().sort.clone().unwrap_or(DEFAULT_SORT.into()));
    let shown = Memo::new(move |_| lines(&store.host_state.read().processes, &sort.read()));
    let largest = Memo::new(move |_| {
        store.host_state.read().processes.values().map(Process::known_bytes).max().unwrap_or(0).max(1)
    });
    let head = move |(key, title): (&'static str, &'static str)| {
        let order = move || {
            let is_reversed = sort.read().starts_with('-');
            let rises = ["name", "user", "gpu"].contains(&key) != is_reversed;
            (sort.read().trim_start_matches('-') == key).then_some(if rises { "ascending" } else { "descending" })
        };
        let choose =
            move |_| store.route.write().sort = Some(if sort.get() == key { format!("-{key}") } else { key.into() });
        view! { <th class=key aria-sort=order><button on:click=choose>{title}</button></th> }
    };
    let line = move |line| match line {
        Line::Process(id, is_worker) => view! { <ProcessRow id is_worker largest /> }.into_any(),
        Line::Heading(name, about) => {
            view! { <tr><td class="name" colspan="6"><b>{name}</b><small>{about}</small></td></tr> }.into_any()
        }
    };
    let key = |row: Row| view! { <span title=row.meaning()>{named_swatch(row)}</span> };
    view! {
        <table>
            <thead><tr>{COLUMNS.map(head)}</tr></thead>
            <tbody><For each=move || shown.get() key=Clone::clone children=line /></tbody>
        </table>
        <p class="key">{Row::ALL.map(key)}</p>
    }
}

#[component]
fn ProcessRow(id: ProcessId, is_worker: bool, largest: Memo<u64>) -> impl IntoView {
    let store = store();
    let process = Memo::new(move |_| store.host_state.read().processes.get(&id).cloned().unwrap_or_default());
    let about = move || {
        let process = process.read();
        let facts = [
            Some(format!("PID {}", id.pid)),
            process.rank.map(|rank| format!("rank {rank}")),
            process.container.clone(),
            process.parked.as_ref().map(|parked| format!("{} parked in host RAM", size(parked.size_bytes))),
            process
                .rescue
                .as_ref()
                .filter(|it| it.spilled_bytes > 0)
                .map(|it| format!("{} spilled", size(it.spilled_bytes))),
        ];
        facts.into_iter().flatten().collect::<Vec<_>>().join(" · ")
    };
    let devices =
        move || process.read().memory.iter().map(|ledger| ledger.device.to_string()).collect::<Vec<_>>().join(", ");
    let total = move || {
        process
            .with(|p| if p.memory.is_empty() { "none".into() } else { maybe_size(p.sum(|ledger| ledger.total_bytes)) })
    };
    let freeable = move || {
        let process = process.read();
        match process.sum(|ledger| ledger.cached_bytes) {
            // Only a search can tell what its CPU arrays would free.
            _ if process.memory.is_empty() => ().into_any(),
            Some(bytes) => view! { <span title="Cached memory. Open the process to see what else can be freed." class:gain={bytes > 0}>{size(bytes)}</span> }.into_any(),
            None => {
                let why = if !process.permitted {
                    "no permission"
                } else if process.unusable_probe().is_some() {
"other version"
} else if process.attached {
                    "unknown"
                } else {
                    "no probe"
                };
                view! { <span class="tag" title=process.probe_trouble.clone()>{why}</span> }.into_any()
            }
        }
    };
    view! {
        <tr class="process" class:worker=is_worker>
            <td class="name">
                <a href=move || store.href(Some(id)) title=move || process.read().command.clone()>{move || process.read().name.clone()}</a>
                {move || process.read().findings.first().map(|one| view! { <span class="tag alarm" title=one.account()>{one.title()}</span> })}
                <small>{about}</small>
            </td>
            <td class="user">{move || process.read().user.clone()}</td>
            <td class="gpu">{devices}</td>
            <td class="idle">{move || activity(&process.read(), store.now.get())}</td>
            <td class="memory">
                <div>
                    <b>{total}</b>
                    <span class="track">
                        <span style:width=move || format!("{:.1}%", 100.0 * process.read().known_bytes() as f64 / largest.get() as f64)>
                            {move || ledger_bar(&process.read())}
                        </span>
                    </span>
                </div>
            </td>
            <td class="freeable">{freeable}</td>
        </tr>
    }
}
