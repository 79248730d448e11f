//! The bar above a recording: its controls, its chapters and the caption of the moment.

use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_protocol::{
    advice::View,
    record::{Caption, RecordingFile},
    text::duration,
};

use super::common::prose;
use crate::{
    api,
    route::{Route, Source},
    store::{Store, TICK, store},
};

#[component]
pub fn ReplayBar() -> impl IntoView {
    let store = store();
    let player = store.player;
    let toggle =
        move |_| if player.is_playing.get() { player.pause_at(store, store.now.get()) } else { player.play(store) };
    let elapsed = move || store.now.get() - player.range.get().0;
    let length = move || player.range.with(|(start, end)| end - start);
    let seek =
        move |event| player.pause_at(store, player.range.get().0 + event_target_value(&event).parse().unwrap_or(0.0));
    let live = Route { source: Some(Source::Live), ..Route::default() }.href();
    let why = move || {
        let lead =
            if player.notice.read().is_some() { "This machine has no GPU, so this is a recording. " } else { "" };
        (store.route.read().source == Some(Source::Demo))
            .then(|| view! { <small>{lead}<a href=live.clone()>"Show this machine"</a></small> })
    };
    let file = RwSignal::new(RecordingFile::default());
    if store.route.read_untracked().source != Some(Source::Demo) {
        spawn(async move { file.set(api::get(store, "recording").await.unwrap_or_default()) });
    }
    let cut_short = move || {
        let text = "The file ends in the middle of a record, as when its recorder was killed. Everything before that is \
             shown.";
        file.get().is_cut_short.then(|| view! { <span class="tag alarm">"Incomplete"</span><small>{text}</small> })
    };
    view! {
        <section class="replay" aria-label="Recording">
            <p><b>{move || store.host_state.read().hello.recording.clone()}</b>{why}{cut_short}</p>
            <button on:click=toggle>{move || if player.is_playing.get() { "Pause" } else { "Play" }}</button>
            <input type="range" aria-label="Moment" step="any" max=length prop:value=elapsed on:input=seek />
            <span>{move || format!("{} of {}", duration(elapsed()), duration(length()))}</span>
            <Show when=move || !store.host_state.read().hello.captions.is_empty()><Captions /></Show>
        </section>
    }
}

/// Goes to what the caption is about.
fn show(store: Store, caption: &Caption) {
    store.redirect(store.route.get_untracked().to(caption.process));
    let card = match caption.view {
        Some(View::Peak) => ".peak-card",
        Some(View::Owners) => ".owners",
        Some(View::Holders | View::Growth) => ".holders",
        _ => ".top",
    };
    let scroll = move || document().query_selector(card).into_iter().flatten().for_each(|card| card.scroll_into_view());
    // The card is drawn only after the route has changed.
    set_timeout(scroll, TICK / 2);
}

#[component]
fn Captions() -> impl IntoView {
    let store = store();
    let current = Memo::new(move |_| store.host_state.read().hello.caption_at(store.now.get()).cloned());
    // The view follows the story while that plays, unless the user has chosen something to look at.
    Effect::watch(
        move || current.get(),
        move |now, before, _| {
            let (Some(now), Some(Some(before))) = (now, before) else { return };
            let is_untouched = store.route.with_untracked(|route| *route == route.to(before.process));
            if store.player.is_playing.get_untracked() && is_untouched {
                show(store, now);
            }
        },
        false,
    );
    let mut chapters = store.host_state.read_untracked().hello.captions.clone();
    chapters.dedup_by(|next, first| next.title == first.title);
    let chapter = move |first: Caption| {
        let (title, first) = (first.title.clone(), StoredValue::new(first));
        let is_current = move || current.read().as_ref().is_some_and(|now| now.title == first.read_value().title);
        let go = move |_| {
            store.player.play_from(store, first.read_value().time);
            show(store, &first.read_value());
        };
        view! { <button aria-pressed=move || is_current().to_string() on:click=go>{title}</button> }
    };
    let shown = Memo::new(move |_| store.route.read().process);
    let text = move || {
        let caption = current.get()?;
        let words = prose(&caption.text);
        let link = (shown.get() != caption.process)
            .then(|| view! { " "<button class="link" on:click=move |_| show(store, &caption)>"Show me"</button> });
        Some(view! { {words}{link} })
    };
    view! {
        <div class="story">
            <p class="caption" aria-live="polite">{text}</p>
            <div class="choices" role="group" aria-label="Chapter">{chapters.into_iter().map(chapter).collect_view()}</div>
        </div>
    }
}
