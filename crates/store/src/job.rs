//! Reads the files of a job's ranks, from a disk or from an upload. Of each file only a summary is kept.

use std::{
    collections::HashMap,
    io::{self, Read},
};

use anyhow::{Result, bail};
use vramscope_analysis::{
    findings::oom::message,
    ranks::{
        Rank,
        folder::{ending, is_of_other_kind},
        has_run_out, job_report, numbers,
    },
};
use vramscope_protocol::{
    Time,
    finding::Finding,
    problem::Problem,
    ranks::{JobReport, PassedOver, RankReport},
};
use vramscope_render::ranks::is_own_output;

use crate::files::{self, Contents, NotText};

const NO_ERROR: &str = "has no out-of-memory error.";
/// More than torchrun's `error.json` has.
const HEAD_BYTES: u64 = 1 << 20;

pub struct JobFile {
    pub path: String,
    /// Set for a snapshot.
    pub checksum: Option<String>,
    ranks: Result<Vec<Rank>, PassedOver>,
}

pub fn passed_over(path: &str, reason: impl Into<String>, may_matter: bool) -> PassedOver {
    PassedOver { file: path.into(), reason: reason.into(), may_matter }
}

/// torchrun's `error.json` has the time of the error.
fn time_in_error_file(content: &[u8]) -> Option<Time> {
    let error: serde_json::Value = serde_json::from_slice(content).ok()?;
    error.pointer("/message/extraInfo/timestamp")?.as_str()?.parse().ok()
}

/// A job's own log has the lines of all its ranks.
fn ranks_in_log(time: Option<Time>, verdict: Finding, text: &str) -> Vec<Rank> {
    let of_rank = |(rank, lines): (u32, String)| {
        Some(Rank::of_log(Some(rank), Finding { time, ..message::explain(&lines).ok()? }))
    };
    let mut ranks: Vec<_> = numbers::in_log(text).into_iter().filter_map(of_rank).collect();
    let whole = Rank::of_log(None, Finding { time, ..verdict });
    if ranks.is_empty() || (has_run_out(&whole.report) && !ranks.iter().any(|rank| has_run_out(&rank.report))) {
        ranks.push(whole);
    }
    ranks
}

/// `is_named` says that the user gave this very file, and not its folder.
pub fn read<R: Read>(path: String, is_named: bool, open: impl FnOnce() -> io::Result<R>) -> JobFile {
    if !is_named && is_of_other_kind(&path) {
        let ranks = Err(passed_over(&path, "is code, settings or weights, by its name.", false));
        return JobFile { path, checksum: None, ranks };
    }
    let (mut head, mut is_empty, mut checksum) = (Vec::new(), false, None);
    let contents = open().map_err(Into::into).and_then(|mut source| {
        is_empty = source.by_ref().take(HEAD_BYTES).read_to_end(&mut head)? == 0;
        files::read("", head.chain(source))
    });
    let ranks = match contents {
        Ok(Contents::Snapshot(analysed)) => {
            checksum = Some(analysed.checksum);
            Ok(vec![Rank::of_snapshot(analysed.report, &path)])
        }
        Ok(Contents::Recording(recording)) => Ok(Rank::of_recording(recording.records, recording.is_cut_short)),
        Ok(Contents::Log(_, text)) if is_own_output(&text) => {
            Err(passed_over(&path, "is one of vramscope's own reports.", false))
        }
        Ok(Contents::Log(verdict, text)) => Ok(ranks_in_log(time_in_error_file(&head), *verdict, &text)),
        Err(error) => unreadable(&path, is_named, is_empty, &error),
    };
    JobFile { path, checksum, ranks }
}

fn unreadable(path: &str, is_named: bool, is_empty: bool, error: &anyhow::Error) -> Result<Vec<Rank>, PassedOver> {
    let row = |problem: String| Ok(vec![RankReport { problem: Some(problem), ..RankReport::default() }.into()]);
    let is_ours = path.rsplit('/').next().is_some_and(|name| name.starts_with("recording-"));
    match error.downcast_ref::<Problem>() {
        Some(problem) if is_named && *problem == message::no_message() => {
            row("This rank's file contains no out-of-memory error.".into())
        }
        _ if is_named => row(format!("This rank's file {error:#}")),
        Some(problem) if *problem == message::no_message() => Err(passed_over(path, NO_ERROR, false)),
        Some(problem) => Err(passed_over(path, format!("has no GPU error. {problem}"), false)),
        None if is_empty && !is_ours && !matches!(ending(path), "pickle" | "pkl") => {
            Err(passed_over(path, NO_ERROR, false))
        }
        None if error.is::<NotText>() => Err(passed_over(path, "is not text, a snapshot or a recording.", false)),
        // A folder also has pickles of other things, and pages.
        None => Err(passed_over(path, format!("{error:#}"), is_ours || is_empty || files::is_damage(error))),
    }
}

/// In one of torchrun's folders, the rank before a log's lines is also that of the files beside the log.
fn ranks_of_files(names: &[String], found: &[Result<Vec<Rank>, PassedOver>]) -> Vec<Option<u32>> {
    let folder = |name| numbers::torchrun_folder(name).map(|(_, folder)| folder);
    let labelled = names.iter().zip(found).filter_map(|(name, ranks)| match ranks.as_deref() {
        Ok([only]) => folder(name).zip(only.report.rank),
        _ => None,
    });
    let labelled: HashMap<_, _> = labelled.collect();
    let rank = |(name, in_path)| folder(name).and_then(|folder| labelled.get(folder).copied()).or(in_path);
    names.iter().map(String::as_str).zip(numbers::in_paths(names)).map(rank).collect()
}

/// `place` names what the user gave. `skipped` are the files that were not even opened.
pub fn report(place: &str, mut files: Vec<JobFile>, mut skipped: Vec<PassedOver>) -> Result<JobReport> {
    files.sort_by_cached_key(|file| numbers::natural_order(&file.path));
    let (names, found): (Vec<_>, Vec<_>) = files.into_iter().map(|file| (file.path, file.ranks)).unzip();
    let numbers = ranks_of_files(&names, &found);
    let is_quiet_log = |found: &Result<_, PassedOver>| found.as_ref().is_err_and(|one| one.reason == NO_ERROR);
    let quiet = found.iter().zip(&numbers).filter(|(found, _)| is_quiet_log(found)).filter_map(|(_, number)| *number);
    let quiet_ranks = quiet.collect();
    let mut all = Vec::new();
    for (ranks, (name, number)) in found.into_iter().zip(names.iter().zip(numbers)) {
        for mut rank in ranks.map_err(|one| skipped.push(one)).unwrap_or_default() {
            let own = &mut rank.report;
            (own.rank, own.files) = (own.rank.or(number.filter(|_| own.pid.is_none())), vec![name.clone()]);
            all.push(rank);
        }
    }
    if all.is_empty() {
        let unread = skipped.iter().find(|one| one.may_matter).map(|one| format!(" {} {}", one.file, one.reason));
        bail!(
            "No file in {place} is a snapshot, a recording of GPU memory or a log with an out-of-memory error. To make \
             such a folder, run `vramscope run --record DIR -- COMMAND`.{}",
            unread.unwrap_or_default()
        );
    }
    Ok(job_report(all, skipped, quiet_ranks))
}
