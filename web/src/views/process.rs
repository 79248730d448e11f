//! One process: the sentence, the buttons, the timeline, the holders and the map.

use leptos::{context::Provider, prelude::*};
use vramscope_protocol::{process::Process, process_id::ProcessId, text::duration};
use vramscope_render::{
    headline::{Emphasis, Headline},
    process::ProcessText,
};

use super::{
    actions::{Actions, Buttons, LogCard, Progress, Question, Tray},
    attach::AttachOffer,
    cells::Cells,
    common::{Empty, HasButtons, activity, prose},
    devices::{DeviceTabs, Maps, Timelines},
    findings::Findings,
    holders::HolderTree,
    lines::Lines,
    owners::OwnerList,
    past::Announcement,
    peak::PeakCard,
    rescue::RescueCard,
    subject::{Scope, Subject},
};
use crate::{
    lab::Sidebar,
    store::{Connection, store},
};

#[component]
pub fn ProcessView(id: ProcessId) -> impl IntoView {
    let store = store();
    let found = Memo::new(move |last: Option<&Option<Process>>| {
        let host_state = store.host_state.read();
        let known = host_state.processes.get(&id).or_else(|| host_state.exited.iter().find(|process| process.id == id));
        // A server that has restarted has forgotten it. A recording that was wound back has not met it yet.
        let is_live = store.connection.get() != Connection::Replay;
        known.cloned().or_else(|| last.filter(|_| is_live).cloned().flatten())
    });
    let process = Memo::new(move |_| found.get().unwrap_or(Process { id, ..Process::default() }));
    let scope = Memo::new(move |_| Some(Scope::of(found.read().as_ref()?, store.route.read().device.as_ref())));
    let progress = Progress::new(store, id, process);
    if !store.is_sidebar {
        Effect::new(move || {
            let name = found.read().as_ref().map_or(format!("PID {}", id.pid), |process| process.name.clone());
            document().set_title(&format!("{name} · vramscope"));
        });
    }
    move || match scope.get() {
        Some(scope) => view! { <InScope process scope progress /> }.into_any(),
        None => view! { <Absent id /> }.into_any(),
    }
}

#[component]
fn Absent(id: ProcessId) -> impl IntoView {
    let store = store();
    let first_seen = store.player.playback.read_value().first_seen(id).map(|(time, first)| (time, first.name.clone()));
    let is_to_come = |(time, _): &(f64, String)| {
        store.connection.get_untracked() == Connection::Replay && *time > store.now.get_untracked()
    };
    let back = view! { <a href=move || store.href(None)>"Show all processes"</a> };
    match first_seen.filter(is_to_come) {
        Some((time, name)) => {
            let text = format!(
                "The process first appears {} into this recording.",
                duration(time - store.player.range.get_untracked().0)
            );
            view! {
                <Empty title=format!("{name} has not started yet") text>
                    <p><button on:click=move |_| store.player.pause_at(store, time)>"Go to its start"</button></p>
                    {back}
                </Empty>
            }
            .into_any()
        }
        None => {
            let text = "The process has exited, or holds no GPU memory and has no probe.";
            view! { <Empty title=format!("PID {} is not here", id.pid) text>{back}</Empty> }.into_any()
        }
    }
}

#[component]
fn InScope(process: Memo<Process>, scope: Scope, progress: Progress) -> impl IntoView {
    let store = store();
    let id = process.read_untracked().id;
    let subject = Subject::new(store, process, scope, progress.is_gone);
    let actions = Actions::new(store, subject, progress);
    let can_act =
        move || store.connection.get() == Connection::Live && !actions.is_blocked() && process.read().permitted;
    if let Some(Sidebar { pressed, .. }) = use_context() {
        Effect::new(move || {
            if let Some((Some(meant), action)) = pressed.get() {
                pressed.set(None);
                if meant == id {
                    untrack(|| actions.command(action));
                }
            }
        });
    }
    let is_gone = subject.is_gone;
    let headline = Memo::new(move |_| subject.headline());
    let is_probed =
        Memo::new(move |_| process.with(|process| process.attached && process.parked.is_none()) && !is_gone.get());
    let facts = move || {
        let process = process.read();
        let state = match (is_gone.get(), subject.has_exited.get()) {
            (true, true) => "Exited".into(),
            (true, false) => "No longer listed".into(),
            (false, _) => activity(&process, store.now.get()),
        };
        let rank = process.rank.map(|rank| format!("rank {rank}"));
        let facts =
            [Some(format!("PID {}", id.pid)), Some(process.user.clone()), rank, process.container.clone(), Some(state)];
        facts.into_iter().skip(if store.is_sidebar { 4 } else { 0 }).flatten().collect::<Vec<_>>().join(" · ")
    };
    let obstacle = Memo::new(move |_| {
        let process = process.read();
        let rescue = vramscope_render::rescue::present_in(&process, store.now.get());
        match (process.permitted, process.attached) {
            _ if is_gone.get() => None,
            _ if rescue.is_some() || process.parked.is_some() => rescue,
            (false, _) => Some(format!(
                "The process belongs to {}, so only its total is shown. To do more, run the server as that user or \
                 as root.",
                process.user
            )),
            _ => process.limitation(),
        }
    });
    let is_bare = Memo::new(move |_| {
        process.with(|own| own.permitted && own.lacks_probe() && own.parked.is_none()) && !is_gone.get()
    });
    // A report, a caption or the notice of a spill says the same. After an exit, "Nothing was lost" is no longer true.
    let may_announce = move || {
        let has_spilled = process.read().rescue.as_ref().is_some_and(|rescue| rescue.spilled_bytes > 0);
        let has_captions = !store.host_state.read().hello.captions.is_empty();
        !(progress.shows_result() || has_captions || has_spilled || is_gone.get())
    };
    let content = move || {
        view! {
            <nav class="heading">
                <Show when=move || !store.is_sidebar>
                    <a href=move || store.href(None)>"All processes"</a>
                    <h1 title=move || process.read().command.clone()>{move || process.read().name.clone()}</h1>
                </Show>
                <span class="facts">{facts}</span>
                <DeviceTabs subject />
            </nav>
            <section class="card hero">
                <p class="sentence">{move || sentence(headline.get())}</p>
                <Show when=move || process.read().permitted && !is_gone.get()><Buttons actions /></Show>
            </section>
            {move || obstacle.get().map(|text| view! { <p class="notice">{prose(&text)}</p> })}
            <Show when=move || is_bare.get()><AttachOffer actions /></Show>
            <Show when=may_announce><Announcement id /></Show>
            <Tray progress />
            <Question actions />
            <Findings subject />
            <Timelines subject log=progress.log />
            <Show when=move || is_probed.get()>
                <div class="columns">
                    <div class="stack">
                        <HolderTree actions />
                        {subject.is_on_gpu().then(|| view! { <OwnerList subject /> })}
                    </div>
                    {subject.is_on_gpu().then(|| view! {
                        <div class="stack">
                            <Maps subject />
                            <For each=move || subject.devices.get() key=|device| *device children=move |device| view! { <Cells subject device /> } />
                            <Lines actions />
                        </div>
                    })}
                </div>
            </Show>
            <RescueCard actions />
            <PeakCard actions is_probed />
            <LogCard log=progress.log of_one_process=true />
        }
    };
    // `provide_context` would also reach the view that replaces this one.
    view! { <Provider value=HasButtons(Signal::derive(can_act), id.pid)>{content()}</Provider> }
}

fn sentence(headline: Headline) -> AnyView {
    let styled = |(words, emphasis): (String, Emphasis)| match emphasis {
        Emphasis::None => words.into_any(),
        Emphasis::Total => view! { <b>{words}</b> }.into_any(),
        Emphasis::Gain => view! { <b class="gain">{words}</b> }.into_any(),
    };
    headline.pieces.into_iter().map(styled).collect_view().into_any()
}
