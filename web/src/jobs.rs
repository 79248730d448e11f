//! Sends a job's folder to the server, and later the snapshot of a rank that the user opens.

use std::collections::{BTreeSet, HashMap};

use leptos::{prelude::*, task::spawn_local};
use vramscope_analysis::ranks::folder::{MAX_FILES, SUMMARY, is_of_other_kind, too_many_files};
use vramscope_protocol::ranks::OpenJob;
use web_sys::{Blob, File, FormData, XmlHttpRequest};

use crate::{
    api,
    files::{Files, Remark},
    folder::Listing,
    route::{FileLink, Route},
    store::Store,
};

#[derive(Clone, Copy)]
pub struct Jobs {
    store: Store,
    files: Files,
    /// The ranks' snapshots by checksum. The server keeps only their summaries.
    snapshots: StoredValue<HashMap<String, File>, LocalStorage>,
    /// It is notified when a folder has been sent.
    pub sent: Trigger,
}

impl Jobs {
    pub fn new(store: Store, files: Files) -> Self {
        let jobs = Self { store, files, snapshots: StoredValue::new_local(HashMap::new()), sent: Trigger::new() };
        let shown = Memo::new(move |_| store.route.read().snapshot.clone());
        Effect::new(move || {
            let missing = shown.get().filter(|link| untrack(|| files.find(link)).is_none());
            if let Some(file) = missing.and_then(|link| jobs.snapshots.read_value().get(&link.key).cloned()) {
                files.send(vec![file], false);
            }
        });
        jobs
    }

    pub fn send(self, listing: impl Future<Output = Result<Listing, String>> + 'static) {
        self.files.remarks.set(Vec::new());
        spawn_local(async move {
            if let Err(why) = async { self.open(listing.await?).await }.await {
                self.files.remarks.write().push(Remark::Refusal(why));
            }
            self.files.reading.set(None);
        });
    }

    async fn open(self, mut listing: Listing) -> Result<(), String> {
        listing.retain(|(_, file)| file.name() != SUMMARY);
        match listing.len() {
            0 => {
                return Err(
                    "The folder has no files. Drop the folder that has a job's snapshots, recordings or logs.".into()
                );
            }
            count if count > MAX_FILES => return Err(too_many_files()),
            _ => {}
        }
        let tops: BTreeSet<_> = listing.iter().filter_map(|(path, _)| path.split('/').next()).collect();
        let name = Vec::from_iter(tops).join(", ");
        let send = |request: &XmlHttpRequest| {
            let (form, nothing) = (FormData::new()?, Blob::new()?);
            for (path, file) in &listing {
                // Weights may be huge, and the server needs only their names to pass them over.
                form.append_with_blob_and_filename("file", if is_of_other_kind(path) { &nothing } else { file }, path)?;
            }
            request.send_with_opt_form_data(Some(&form))
        };
        let job: OpenJob = api::upload(self.store, ("job", &name), send, self.files.begin_reading(name.clone()))
            .await
            .map_err(|problem| problem.detail)?;
        let by_path: HashMap<_, _> = listing.into_iter().collect();
        let snapshots = job
            .report
            .ranks
            .iter()
            .filter_map(|rank| Some((rank.snapshot.clone()?, by_path.get(rank.files.first()?)?.clone())));
        self.snapshots.set_value(snapshots.collect());
        self.sent.notify();
        let link = FileLink { key: job.checksum, name: Some(job.name) };
        self.store.go_to(Route { job: Some(link), ..self.store.route.get_untracked().to(None) });
        Ok(())
    }
}
