//! The view, kept in the address's fragment so that a link brings it back.

use vramscope_protocol::{Time, device::DeviceRef, holder_id::HolderId, process_id::ProcessId, report::OpenSnapshot};
use web_sys::UrlSearchParams;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Live,
    /// The recording that is built in.
    Demo,
}

/// A snapshot or a job, as a link names it.
#[derive(Clone, Debug, PartialEq)]
pub struct FileLink {
    /// Its checksum or, in the link that `vramscope open` prints, its number.
    pub key: String,
    /// By which it is asked for, where the server no longer has it.
    pub name: Option<String>,
}

impl FileLink {
    pub fn to(snapshot: &OpenSnapshot) -> Self {
        Self { key: snapshot.checksum.clone(), name: Some(snapshot.report.name.clone()) }
    }

    pub fn find<'a>(&self, open: &'a [OpenSnapshot]) -> Option<&'a OpenSnapshot> {
        let same = open.iter().filter(|one| one.checksum == self.key || one.id.to_string() == self.key);
        same.min_by_key(|one| Some(&one.report.name) != self.name.as_ref())
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    /// Unset, it is live unless the machine has nothing to show.
    pub source: Option<Source>,
    pub process: Option<ProcessId>,
    pub device: Option<DeviceRef>,
    pub holder: Option<HolderId>,
    /// The title of the what-if that the step's picture shows.
    pub what_if: Option<String>,
    /// The seconds that timelines show, and where they end. Unset, they fit the data and follow the present.
    pub span: Option<f64>,
    pub end: Option<Time>,
    /// A column's key, after a minus for the reverse order.
    pub sort: Option<String>,
    /// The moment at which a replay is paused.
    pub at: Option<Time>,
    /// An open snapshot, the one that it is compared with, and the event that is shown.
    pub snapshot: Option<FileLink>,
    pub against: Option<FileLink>,
    pub event: Option<u32>,
    /// A job whose folder was dropped on the page.
    pub job: Option<FileLink>,
}

fn fields_of(href: &str) -> Option<UrlSearchParams> {
    UrlSearchParams::new_with_str(href.trim_start_matches('#')).ok()
}

pub fn token_in(href: &str) -> Option<String> {
    fields_of(href)?.get("token")
}

impl Route {
    pub fn of_href(href: &str) -> Self {
        let fields = fields_of(href);
        let field = |name| fields.as_ref()?.get(name);
        let number = |name| field(name)?.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
        let file = |key, name| Some(FileLink { key: field(key)?, name: field(name) });
        Self {
            source: field("source").map(|name| if name == "demo" { Source::Demo } else { Source::Live }),
            process: field("process").and_then(|id| id.parse().ok()),
            device: field("device").and_then(|device| device.parse().ok()),
            holder: field("holder").map(HolderId::from),
            what_if: field("what_if"),
            job: file("job", "job_name"),
            span: number("span"),
            end: number("end"),
            sort: field("sort"),
            at: number("at"),
            snapshot: file("snapshot", "name"),
            against: file("against", "against_name"),
            event: field("event").and_then(|event| event.parse().ok()),
        }
    }

    pub fn href(&self) -> String {
        let seconds = |value: Option<f64>| {
            value.map(|value| match self.snapshot {
                Some(_) => format!("{value:.7}"),
                None => format!("{value:.1}"),
            })
        };
        let fields = [
            ("source", self.source.map(|source| if source == Source::Demo { "demo" } else { "live" }.into())),
            ("process", self.process.map(|id| id.to_string())),
            ("device", self.device.as_ref().map(ToString::to_string)),
            ("holder", self.holder.as_ref().map(ToString::to_string)),
            ("what_if", self.what_if.clone()),
            ("job", self.job.as_ref().map(|job| job.key.clone())),
            ("job_name", self.job.as_ref().and_then(|job| job.name.clone())),
            ("span", seconds(self.span)),
            ("end", seconds(self.end)),
            ("sort", self.sort.clone()),
            // Rounded, it could fall on the other side of a change.
            ("at", self.at.map(|at| at.to_string())),
            ("snapshot", self.snapshot.as_ref().map(|file| file.key.clone())),
            ("name", self.snapshot.as_ref().and_then(|file| file.name.clone())),
            ("against", self.against.as_ref().map(|file| file.key.clone())),
            ("against_name", self.against.as_ref().and_then(|file| file.name.clone())),
            ("event", self.event.map(|id| id.to_string())),
        ];
        let pair =
            |(name, value): (&str, Option<String>)| Some(format!("{name}={}", js_sys::encode_uri_component(&value?)));
        format!("#{}", fields.into_iter().filter_map(pair).collect::<Vec<_>>().join("&"))
    }

    /// What the view is of, apart from how it is shown.
    pub fn content(&self) -> (Option<ProcessId>, [Option<FileLink>; 3]) {
        (self.process, [self.snapshot.clone(), self.against.clone(), self.job.clone()])
    }

    /// The same source and moment, showing `process`, or the host.
    pub fn to(&self, process: Option<ProcessId>) -> Self {
        Self { source: self.source, at: self.at, sort: self.sort.clone(), process, ..Self::default() }
    }
}

/// The longest span that a live timeline shows when none is chosen.
pub const FITTED_SECONDS: f64 = 600.0;
