//! Reads the files of a job's ranks on every core. Of each file only a summary is kept.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use vramscope_analysis::{
    findings::oom::message,
    ranks::{Rank, job_report, ranks_in_names},
};
use vramscope_protocol::{
    Time,
    ranks::{JobReport, RankReport},
};
use vramscope_store::files::{self, Contents};
use walkdir::WalkDir;

/// A folder with more is probably the wrong one.
const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 5;
/// What `run --record` writes at the end, which is no rank's file.
pub const SUMMARY: &str = "summary.txt";

pub fn is_job(paths: &[PathBuf]) -> bool {
    paths.len() > 1 || paths.iter().any(|path| path.is_dir())
}

/// Each with whether it was named itself.
fn list(paths: &[PathBuf]) -> Result<Vec<(PathBuf, bool)>> {
    let mut found = Vec::new();
    for entry in paths.iter().flat_map(|path| WalkDir::new(path).max_depth(MAX_DEPTH).sort_by_file_name()) {
        let entry = entry.context("Cannot read the ranks' files. Check their names and permissions")?;
        if entry.path().is_file() && (entry.depth() == 0 || entry.file_name() != SUMMARY) {
            found.push((entry.path().to_owned(), entry.depth() == 0));
        }
        ensure!(
            found.len() <= MAX_FILES,
            "There are over {MAX_FILES} files. Give the folder of one job, or the files themselves."
        );
    }
    Ok(found)
}

/// torchrun's `error.json` has the time of the error.
fn time_in_error_file(path: &Path) -> Option<Time> {
    let error: serde_json::Value =
        serde_json::from_slice(&fs::read(path.extension().filter(|it| *it == "json").map(|_| path)?).ok()?).ok()?;
    error.pointer("/message/extraInfo/timestamp")?.as_str()?.parse().ok()
}

fn read(path: &Path, is_named: bool) -> Vec<Rank> {
    match File::open(path).map_err(Into::into).and_then(|file| files::read("", file)) {
        Ok(Contents::Snapshot(analysed)) => vec![Rank::of_snapshot(analysed.report)],
        Ok(Contents::Recording(recording)) => Rank::of_recording(recording.records),
        Ok(Contents::Log(mut failure)) => {
            failure.time = time_in_error_file(path);
            vec![Rank::of_log(*failure)]
        }
        Err(error) => {
            // A folder also has checkpoints, and logs with no error in them.
            let is_meant =
                is_named || [".pickle", ".pkl", ".jsonl"].iter().any(|ending| path.to_string_lossy().contains(ending));
            let problem = Some(match error.downcast_ref() == Some(&message::no_message()) {
                true => "This rank's file contains no out-of-memory error.".into(),
                false => format!("This rank's file {error:#}"),
            });
            Vec::from_iter(is_meant.then(|| RankReport { problem, ..RankReport::default() }.into()))
        }
    }
}

pub fn report(paths: &[PathBuf]) -> Result<JobReport> {
    let listed = list(paths)?;
    let read = |(path, is_named): &(PathBuf, bool)| (path.display().to_string(), read(path, *is_named));
    let (names, found): (Vec<_>, Vec<_>) = listed.par_iter().map(read).filter(|(_, ranks)| !ranks.is_empty()).unzip();
    ensure!(
        !found.is_empty(),
        "No file in {} is a snapshot, a recording of GPU memory or a log with an out-of-memory error. To make such a \
         folder, run `vramscope run --record DIR -- COMMAND`.",
        paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", ")
    );
    let mut all = Vec::new();
    for (ranks, (name, number)) in found.into_iter().zip(names.iter().zip(ranks_in_names(&names))) {
        for mut rank in ranks {
            let own = &mut rank.report;
            (own.rank, own.files) = (own.rank.or(number.filter(|_| own.pid.is_none())), vec![name.clone()]);
            all.push(rank);
        }
    }
    Ok(job_report(all))
}
