//! The snapshots that the server has open, and the sending of files to it.

use leptos::{
    prelude::*,
    task::{spawn_local, spawn_local_scoped_with_cancellation as spawn},
};
use vramscope_protocol::{
    finding::Finding,
    problem::Result,
    report::{OpenSnapshot, OpenSnapshots, OpenedFile},
};
use web_sys::{File, FileList};

use crate::{
    api,
    local_time::moment,
    route::{FileLink, Route},
    store::{Connection, Store, change},
};

/// What there is to say of a file, other than by showing it.
#[derive(Clone, PartialEq)]
pub enum Remark {
    Refusal(String),
    /// A log's name, and the verdict on it.
    Verdict(String, Box<Finding>),
}

#[derive(Clone, Copy)]
pub struct Files {
    store: Store,
    /// Latest first. `None` until the server has been asked.
    pub open: RwSignal<Option<Result<Vec<OpenSnapshot>>>>,
    /// The file that is being read, and how much of it has been.
    pub reading: RwSignal<Option<(String, f64)>>,
    pub remarks: RwSignal<Vec<Remark>>,
}

pub fn listed(list: Option<FileList>) -> Vec<File> {
    list.iter().flat_map(|list| (0..list.length()).filter_map(|at| list.get(at))).collect()
}

impl Files {
    pub fn new(store: Store) -> Self {
        let files =
            Self { store, open: RwSignal::new(None), reading: RwSignal::new(None), remarks: RwSignal::default() };
        // Another tab may have opened or closed one, and a server that has restarted has none.
        let view = Memo::new(move |_| store.route.read().content());
        Effect::new(move || {
            view.with(|_| ());
            store.token.track();
            match store.connection.get() {
                Connection::Live | Connection::Replay => spawn(files.refresh()),
                Connection::Loading | Connection::Locked => change(files.open, None),
                Connection::Disconnected => {}
            }
        });
        Effect::new(move || files.complete_link());
        files
    }

    /// While the server does not answer, what is known stays.
    pub async fn refresh(self) {
        let listed = api::get::<OpenSnapshots>(self.store, "snapshots").await.map(|listed| listed.snapshots);
        if listed.is_ok() || !matches!(*self.open.read_untracked(), Some(Ok(_))) {
            change(self.open, Some(listed));
        }
    }

    pub fn find(self, link: &FileLink) -> Option<OpenSnapshot> {
        link.find(self.open.read().as_ref()?.as_ref().ok()?).cloned()
    }

    /// A browser does not tell a file's folder. So files of one name get the time of their trace, or else their checksum.
    pub fn label(self, snapshot: &OpenSnapshot) -> String {
        let began = |one: &OpenSnapshot| one.report.devices.iter().find_map(|device| device.start_time).map(moment);
        let (open, name) = (self.open.read(), &snapshot.report.name);
        let is_twin = |other: &&OpenSnapshot| other.report.name == *name && other.id != snapshot.id;
        let twins: Vec<_> = open.iter().flatten().flatten().filter(is_twin).map(began).collect();
        match began(snapshot).filter(|own| twins.iter().all(|other| other.as_ref() != Some(own))) {
            _ if twins.is_empty() => name.clone(),
            Some(time) => format!("{name} ({time})"),
            None => format!("{name} (checksum {:.8})", snapshot.checksum),
        }
    }

    /// Shows that `name` is being read. The result is called with the share that has been read.
    pub fn begin_reading(self, name: String) -> impl Fn(f64) + 'static {
        let show = move |share| self.reading.set(Some((name.clone(), share)));
        show(0.0);
        show
    }

    /// `vramscope open` gives numbers, which name other files after a restart. The address gets checksums.
    fn complete_link(self) {
        let store = self.store;
        if store.connection.get() == Connection::Loading {
            return;
        }
        let given = store.host_state.read_untracked().hello.snapshots.clone();
        let numbered = |at: usize| given.get(at).map(|id| FileLink { key: id.to_string(), name: None });
        let mut route = store.route.get();
        if route.job.is_none() && (route.snapshot.is_none() || route.snapshot == numbered(0)) {
            (route.snapshot, route.against) = (numbered(0), route.against.or(numbered(1)));
        }
        for link in route.snapshot.iter_mut().chain(&mut route.against) {
            *link = self.find(link).map_or(link.clone(), |found| FileLink::to(&found));
        }
        if route != *store.route.read_untracked() {
            store.redirect(route);
        }
    }

    /// With `as_earlier`, what is shown is set against the file.
    pub fn send(self, mut chosen: Vec<File>, as_earlier: bool) {
        chosen.sort_by(|a, b| b.last_modified().total_cmp(&a.last_modified()));
        self.remarks.set(Vec::new());
        window().scroll_to_with_x_and_y(0.0, 0.0);
        let route = self.store.route.get_untracked();
        let is_missing = |link: &FileLink| untrack(|| self.find(link).is_none());
        let awaited: Vec<_> = route.snapshot.into_iter().chain(route.against).filter(is_missing).collect();
        spawn_local(async move {
            let mut opened = Vec::new();
            // The latest goes last, as the server closes what has gone unused for longest.
            for file in chosen.iter().rev() {
                let progress = self.begin_reading(file.name());
                match api::upload(self.store, ("files", &file.name()), |to| to.send_with_opt_blob(Some(file)), progress)
                    .await
                {
                    Ok(OpenedFile::Snapshot(snapshot)) => opened.insert(0, FileLink::to(&snapshot)),
                    Ok(OpenedFile::Log(finding)) => self.remarks.write().push(Remark::Verdict(file.name(), finding)),
                    Err(problem) => self.remarks.write().push(Remark::Refusal(problem.detail)),
                }
            }
            self.refresh().await;
            self.reading.set(None);
            untrack(|| self.show(opened, &awaited, as_earlier));
        });
    }

    /// `opened` has the latest first. Of exactly two files, the later is shown against the earlier.
    fn show(self, opened: Vec<FileLink>, awaited: &[FileLink], as_earlier: bool) {
        let (kept, closed): (Vec<_>, Vec<_>) = opened.into_iter().partition(|link| self.find(link).is_some());
        if !closed.is_empty() {
            let names: Vec<_> = closed.into_iter().filter_map(|link| link.name).collect();
            let text = format!(
                "Only {} snapshots stay open at a time, so these older ones were closed: {}.",
                kept.len(),
                names.join(", ")
            );
            self.remarks.write().push(Remark::Refusal(text));
        }
        let route = self.store.route.get();

        let against = match &kept[..] {
            [] => return,
            [first, ..] if as_earlier => return self.store.go_to(Route { against: Some(first.clone()), ..route }),
            // It is what the link was waiting for, so the link's moment and zoom hold.
            [only] if awaited.iter().any(|link| link.key == only.key) => return,
            [_, earlier] => Some(earlier.clone()),
            _ => None,
        };
        self.store.go_to(Route { snapshot: kept.first().cloned(), against, ..route.to(None) });
    }
}
