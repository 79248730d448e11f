//! Findings: leaks, out-of-memory errors and bare contexts, and the box that explains a pasted message.

use std::time::Duration;

use gloo_timers::future::sleep;
use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_analysis::{findings::oom::message, heap::growth::grown_since};
use vramscope_protocol::{
    event::EventKind,
    finding::{Finding, FindingKind},
    ledger::Row,
    text::{change, duration},
};
use vramscope_render::finding::FindingText;

use super::{
    common::{prose, tips, warning},
    subject::Subject,
};
use crate::store::{Connection, store};

/// Between the two searches that tell which holder grows.
const GROWTH_TIME: Duration = Duration::from_secs(5);

#[component]
pub fn FindingCard(
    #[prop(into)] finding: Signal<Finding>,
    /// Where it was found, as in ` on GPU 1`.
    #[prop(optional, into)]
    place: String,
    #[prop(optional)] children: Option<Children>,
) -> impl IntoView {
    view! {
        <section class="card finding" class:failure=move || finding.read().kind == FindingKind::Oom>
            <h3>{move || finding.read().title()}{place}</h3>
            <p>{move || prose(&finding.read().account())}</p>
            <p class="advice">{move || tips(&finding.read().advice.to_tips())}</p>
            {children.map(|children| children())}
        </section>
    }
}

#[component]
pub fn Findings(subject: Subject) -> impl IntoView {
    let (store, id) = (store(), subject.process.read_untracked().id);
    let dismissed = RwSignal::new(None);
    let place = move |device: Option<u32>| {
        let among_several = device.filter(|_| subject.process.read_untracked().memory.len() > 1);
        among_several.map(|index| format!(" on GPU {index}")).unwrap_or_default()
    };
    // The last error, until something is done about it.
    let failure = Memo::new(move |_| {
        let host_state = store.host_state.read();
        let own = host_state.events.iter().rev().filter(|event| event.process == id).map(|event| &event.what);
        let mut unanswered = own.take_while(|what| !matches!(what, EventKind::Action { .. }));
        let last = unanswered.find_map(|what| match what {
            EventKind::Finding { finding } if finding.kind == FindingKind::Oom => Some((**finding).clone()),
            _ => None,
        });
        last.filter(|finding| finding.time != dismissed.get())
    });
    let failure_card = move || {
        let finding = failure.get()?;
        let (time, place) = (finding.time, place(finding.device));
        let file = finding.evidence.clone().filter(|_| store.connection.get() == Connection::Live);
        let age = move || time.map(|time| format!("{} ago. ", duration(store.now.get() - time)));
        Some(view! {
            <FindingCard finding place>
                {file.map(|file| view! { <p class="aside">{age}"The evidence is in "<code>{file}</code></p> })}
                <button class="close" aria-label="Dismiss" on:click=move |_| dismissed.set(time)>"×"</button>
            </FindingCard>
        })
    };
    // A leak's rate and time left would be about a process that no longer grows.
    let keys = move || {
        let process = subject.process.read();
        let current = process.findings.iter().filter(|_| !subject.is_gone.get());
        current.map(|one| (one.kind, one.device, one.row)).collect::<Vec<_>>()
    };
    let card = move |key @ (_, device, row): (FindingKind, Option<u32>, Option<Row>)| {
        let finding = Memo::new(move |last: Option<&Finding>| {
            let found =
                subject.process.read().findings.iter().find(|one| (one.kind, one.device, one.row) == key).cloned();
            found.or(last.cloned()).unwrap_or_default()
        });
        let can_search = move || row == Some(Row::InUse) && store.connection.get() == Connection::Live;
        view! { <FindingCard finding place=place(device)><Show when=can_search><GrowingHolder subject /></Show></FindingCard> }
    };
    view! { {failure_card}<For each=keys key=|key| (key.0 as u8, key.1, key.2.map(|row| row as u8)) children=card /> }
}

/// Names the holder that grows, on request.
#[component]
fn GrowingHolder(subject: Subject) -> impl IntoView {
    let store = store();
    let (is_busy, answer) = (RwSignal::new(false), RwSignal::new(String::new()));
    let compare = async move || {
        let before = subject.fetch_holders(store).await?;
        sleep(GROWTH_TIME).await;
        subject.fetch_holders(store).await.map(|after| grown_since(after, &before))
    };
    let find = move |_| {
        is_busy.set(true);
        spawn(async move {
            let seconds = GROWTH_TIME.as_secs();
            let named = compare().await.map(|found| {
                let grown = found
                    .holders
                    .first()
                    .and_then(|holder| Some((holder, holder.growth_bytes.filter(|bytes| *bytes > 0)?)));
                grown.map_or(format!("No holder grew in these {seconds} s. Try again."), |(holder, bytes)| {
                    format!("`{}` grew most: {} in {seconds} s.", holder.path, change(bytes))
                })
            });
            answer.try_set(named.unwrap_or_else(|problem| problem.detail));
            is_busy.try_set(false);
        });
    };
    view! {
        <p class="follow-up">
            <button disabled=is_busy on:click=find>{move || if is_busy.get() { "Comparing two searches…" } else { "Find the holder" }}</button>
            <span role="status">{move || prose(&answer.read())}</span>
        </p>
    }
}

#[component]
pub fn Explain() -> impl IntoView {
    let pasted = RwSignal::new(String::new());
    let verdict = move || match message::explain(&pasted.read()) {
        _ if pasted.read().trim().is_empty() => ().into_any(),
        Ok(finding) => view! { <FindingCard finding /> }.into_any(),
        Err(problem) => warning(&problem.detail).into_any(),
    };
    view! {
        <div class="heading"><h2><label for="pasted">"Explain an out-of-memory message"</label></h2></div>
        <textarea
            id="pasted"
            rows="3"
            spellcheck="false"
            placeholder="Paste a traceback or a log from PyTorch, JAX, TensorFlow, CuPy, Numba, PyCUDA or CUDA.jl. \
                         The text stays in this page."
            on:input=move |event| pasted.set(event_target_value(&event))
        />
        <div role="status">{verdict}</div>
    }
}
