//! A job's ranks side by side.

use leptos::{prelude::*, task::spawn_local_scoped_with_cancellation as spawn};
use vramscope_protocol::ranks::{JobReport, OpenJob};

use super::{
    common::{Empty, loading},
    files::ChooseFolder,
    snapshot::HostLink,
};
use crate::{api, jobs::Jobs, route::FileLink, store::store};

pub fn ranks(report: &JobReport) -> impl IntoView + use<> {
    view! { <section class="card ranks" inner_html=vramscope_render::ranks::markup(report).0 /> }
}

#[component]
pub fn JobView(link: FileLink) -> impl IntoView {
    let (store, jobs, fetched) = (store(), expect_context::<Jobs>(), RwSignal::new(None));
    let name = link.name.unwrap_or("That job".into());
    document().set_title(&format!("{name} · vramscope"));
    Effect::new(move || {
        jobs.sent.track();
        spawn(async move { fetched.set(Some(api::get::<OpenJob>(store, "job").await)) });
    });
    move || match fetched.get() {
        None => loading(),
        Some(Ok(job)) if job.checksum == link.key => {
            view! { <nav class="heading"><HostLink /><h1>{job.name}</h1></nav>{ranks(&job.report)} }.into_any()
        }
        Some(other) => {
            let closed = "The server has restarted, or has opened another job. Open the folder again.";
            let text = other.err().filter(|it| !it.is_not_found()).map_or(closed.into(), |problem| problem.detail);
            view! { <Empty title=format!("{name} is not open") text><p><ChooseFolder label="Choose the folder…" /></p><HostLink /></Empty> }.into_any()
        }
    }
}
