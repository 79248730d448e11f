//! The log of actions. Each row opens to its report.

use std::time::Duration;

use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_analysis::actions::ActionInfo;
use vramscope_protocol::past::Logged;
use vramscope_render::event::LoggedText;

use super::report::Account;
use crate::{
    local_time::moment,
    store::store,
    views::common::{prose, show_more},
};

/// History is fetched after each of these pauses. The server writes every two seconds, but a slow disk delays that.
pub const WRITE_DELAYS: [Duration; 3] = [Duration::from_millis(2500), Duration::from_secs(5), Duration::from_secs(15)];
/// Rows at first, and added by each "Show more".
const PAGE: usize = 6;

/// Where the entries are all `of_one_process`, they do without its name.
#[component]
pub fn LogCard(log: RwSignal<Vec<Logged>>, #[prop(optional)] of_one_process: bool) -> impl IntoView {
    let limit = RwSignal::new(PAGE);
    let shown = move || log.read().iter().take(limit.get()).cloned().collect::<Vec<_>>();
    let key = |entry: &Logged| (entry.process, entry.time.to_bits(), entry.outcome());
    view! {
        <Show when=move || !log.read().is_empty()>
            <section class="card past log">
                <header><h2>"Actions"</h2></header>
                <ul><For each=shown key=key children=move |entry| view! { <LogRow entry of_one_process /> } /></ul>
                {show_more(limit, 5 * PAGE, Signal::derive(move || log.read().len().saturating_sub(limit.get())))}
            </section>
        </Show>
    }
}

#[component]
fn LogRow(entry: Logged, of_one_process: bool) -> impl IntoView {
    let (store, is_open, account) = (store(), RwSignal::new(false), RwSignal::new(None::<Account>));
    let (label, time) = (entry.action.label(), moment(entry.time));
    let what = if of_one_process { label.into() } else { format!("{label}: {}", entry.name) };
    // The report has the error.
    let outcome = Logged { error: None, ..entry.clone() }.outcome();
    let about: Vec<_> = [Some(outcome), entry.place(), Some(entry.by.clone())].into_iter().flatten().collect();
    let about = about.join(" · ");
    Effect::new(move || {
        let entry = entry.clone();
        account.set(None);
        if is_open.get() {
            spawn(async move { account.set(Some(Account::of_entry(store, &entry).await)) });
        }
    });
    let report = move || {
        account
            .get()
            .map(|account| view! { <div class=format!("report {}", account.class())>{account.show(false)}</div> })
    };
    view! {
        <li>
            <button aria-expanded=move || is_open.get().to_string() on:click=move |_| is_open.update(|is_open| *is_open ^= true)>
                <time>{time}</time><span><b>{what}</b><small>{prose(&about)}</small></span>
            </button>
            {report}
        </li>
    }
}
