//! `vramscope open`: the server, on a recording or on snapshots.

use std::{
    cmp::Reverse,
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use vramscope_analysis::report::CUT_SHORT;
use vramscope_protocol::record::{FORMAT_VERSION, Hello, Record, RecordingFile, State};
use vramscope_server::{http::snapshots::SnapshotStore, hub::Hub};
use vramscope_store::{files::Contents, history::History};

use crate::{
    arguments, input, job_files,
    listen::{bind, run, token},
    output::remark,
};

/// The server keeps so many open.
const RANKS_OPENED: usize = 4;

/// The snapshots of the ranks that matter most are opened too.
fn hub_for_job(paths: &[PathBuf], snapshots: &SnapshotStore) -> Result<Arc<Hub>> {
    let mut job = job_files::report(paths)?;
    let mut order: Vec<_> = (0..job.ranks.len()).collect();
    order.sort_by_key(|at| {
        Reverse((
            job.first_failure == Some(*at),
            job.ranks[*at].difference.as_ref().map(|it| it.change_bytes.unsigned_abs()),
        ))
    });
    for at in order.into_iter().take(RANKS_OPENED) {
        let contents = job.ranks[at].snapshot_file.as_ref().map(|file| input::read_file(file.as_ref()));
        if let Some(Ok(Contents::Snapshot(analysed))) = contents {
            job.ranks[at].snapshot = Some(snapshots.add(analysed).checksum);
        }
    }
    Ok(hub_for(Hello { job: Some(job.into()), ..Hello::default() }))
}

fn hub_for_file(file: &Path, against: Option<&Path>, snapshots: &SnapshotStore) -> Result<Arc<Hub>> {
    let showing = |snapshots| hub_for(Hello { snapshots, ..Hello::default() });
    let later = input::read_beside(file, against)?;
    let earlier = against.map(|path| input::read_beside(path, Some(file))).transpose()?;
    Ok(match (later, earlier) {
        (Contents::Recording(mut recording), None) => {
            if recording.is_cut_short {
                remark(CUT_SHORT);
            }
            if let Some(Record::Hello(hello)) = recording.records.first_mut() {
                hello.recording.get_or_insert_with(|| format!("Recorded on {}", hello.host));
            }
            let hub = Hub::replay(recording.records);
            hub.shared().recording_file = Some(RecordingFile { is_cut_short: recording.is_cut_short });
            hub
        }
        (Contents::Snapshot(later), None) => showing(vec![snapshots.add(later).id]),
        (Contents::Snapshot(later), Some(Contents::Snapshot(earlier))) => {
            showing(vec![snapshots.add(later).id, snapshots.add(earlier).id])
        }
        (Contents::Log(..), _) => return Err(input::refuse_log(file)),
        _ => bail!("The page compares only snapshots. For recordings, use `vramscope report --against`."),
    })
}

pub fn open(mut options: arguments::Open) -> Result<()> {
    let snapshots = SnapshotStore::default();
    let hub = if job_files::is_job(&options.file) {
        ensure!(options.against.is_none(), "--against compares with one file. Give only one file.");
        hub_for_job(&options.file, &snapshots)?
    } else {
        let none = "No out-of-memory error has been saved on this machine. Give the file to open.";
        let file = options.file.pop().or_else(|| vramscope_system::datadir::evidence().pop()).context(none)?;
        hub_for_file(&file, options.against.as_deref(), &snapshots)?
    };
    let has_screen = ["DISPLAY", "WAYLAND_DISPLAY"].iter().any(|name| env::var_os(name).is_some());
    let browse = |url: &str| {
        if has_screen && !options.no_browser {
            // The address is printed too, so a missing xdg-open is no loss.
            let _ = Command::new("xdg-open").arg(url).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        }
    };
    run((hub, History::new(None), snapshots), bind(&options.listen)?, &options.listen, token(None)?, browse)
}

/// A recording of nothing, which sends the page on to the snapshots or the job in `hello`.
fn hub_for(hello: Hello) -> Arc<Hub> {
    let hello = Hello { format_version: FORMAT_VERSION, recording: Some("A snapshot".into()), ..hello };
    Hub::replay(vec![Record::Hello(hello), Record::State(State { time: vramscope_system::now(), ..State::default() })])
}
