//! `vramscope open`: the server, on a recording or on snapshots.

use std::{
    env,
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::{Context, Result, bail};
use vramscope_protocol::record::{FORMAT_VERSION, Hello, Record, RecordingFile, State};
use vramscope_server::{files::Contents, history::History, http::snapshots::SnapshotStore, hub::Hub};

use crate::{
    arguments, input,
    listen::{bind, run, token},
    output::remark,
};

pub fn open(options: arguments::Open) -> Result<()> {
    let none = "No out-of-memory error has left evidence here. Name the file to open.";
    let file = options.file.or_else(|| vramscope_system::datadir::evidence().pop()).context(none)?;
    let snapshots = SnapshotStore::default();
    let hub = match (input::read_file(&file)?, options.against.as_deref().map(input::read_file).transpose()?) {
        (Contents::Recording(mut recording), None) => {
            recording.notes().into_iter().for_each(remark);
            if let Some(Record::Hello(hello)) = recording.records.first_mut() {
                hello.recording.get_or_insert_with(|| format!("Recorded on {}", hello.host));
            }
            let hub = Hub::replay(recording.records);
            hub.live().recording_file = Some(RecordingFile { is_cut_short: recording.is_cut_short });
            hub
        }
        (Contents::Snapshot(later), None) => hub_for(vec![snapshots.add(later).id]),
        (Contents::Snapshot(later), Some(Contents::Snapshot(earlier))) => {
            hub_for(vec![snapshots.add(later).id, snapshots.add(earlier).id])
        }
        (Contents::Log(_), _) => return Err(input::refuse_log(&file)),
        _ => bail!("The page compares only snapshots. For recordings, use `vramscope report --against`."),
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

/// A recording of nothing, which sends the page on to these snapshots.
fn hub_for(snapshots: Vec<u32>) -> Arc<Hub> {
    let hello =
        Hello { format_version: FORMAT_VERSION, recording: Some("A snapshot".into()), snapshots, ..Hello::default() };
    Hub::replay(vec![Record::Hello(hello), Record::State(State { time: vramscope_system::now(), ..State::default() })])
}
