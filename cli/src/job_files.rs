//! Reads the files of a job's ranks on every core. Of each file only a summary is kept.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use vramscope_analysis::{
    findings::oom::message,
    ranks::{Rank, has_run_out, job_report, numbers},
};
use vramscope_protocol::{
    Time,
    finding::Finding,
    problem::Problem,
    ranks::{JobReport, PassedOver, RankReport},
};
use vramscope_render::ranks::is_own_output;
use vramscope_store::files::{self, Contents, NotText};
use walkdir::WalkDir;

/// A folder with more is probably the wrong one.
const MAX_FILES: usize = 20_000;
const MAX_DEPTH: usize = 8;
/// What `run --record` writes at the end, which is no rank's file.
pub const SUMMARY: &str = "summary.txt";
const NO_ERROR: &str = "has no out-of-memory error.";
/// Code and notes quote errors that have not happened, and weights have none.
const OTHER_ENDINGS: [&str; 20] = [
    "py",
    "pyc",
    "sh",
    "sbatch",
    "c",
    "cpp",
    "cu",
    "md",
    "rst",
    "yaml",
    "yml",
    "toml",
    "patch",
    "diff",
    "safetensors",
    "pt",
    "pth",
    "ckpt",
    "bin",
    "distcp",
];

pub fn is_job(paths: &[PathBuf]) -> bool {
    paths.len() > 1 || paths.iter().any(|path| path.is_dir())
}

fn passed_over(path: &Path, reason: impl Into<String>, may_matter: bool) -> PassedOver {
    PassedOver { file: path.display().to_string(), reason: reason.into(), may_matter }
}

/// Each with whether it was named itself, and the earlier steps first.
fn list(paths: &[PathBuf], skipped: &mut Vec<PassedOver>) -> Result<Vec<(PathBuf, bool)>> {
    let mut found = Vec::new();
    for entry in paths.iter().flat_map(|path| WalkDir::new(path).max_depth(MAX_DEPTH).follow_links(true)) {
        match entry {
            Err(error) if error.depth() == 0 => {
                bail!("Cannot read the ranks' files. Check their names and permissions: {error}")
            }
            Err(error) => {
                let cause = error.io_error().filter(|cause| cause.kind() != std::io::ErrorKind::NotFound);
                let reason =
                    cause.map_or("is a link that leads nowhere.".into(), |cause| format!("cannot be read: {cause}."));
                skipped.push(passed_over(error.path().unwrap_or(Path::new("")), reason, cause.is_some()));
            }
            Ok(entry) if entry.file_type().is_dir() && entry.depth() == MAX_DEPTH => {
                skipped.push(passed_over(entry.path(), format!("is {MAX_DEPTH} folders deep. Give it by name."), true));
            }
            Ok(entry) if entry.file_type().is_file() && (entry.depth() == 0 || entry.file_name() != SUMMARY) => {
                found.push((entry.path().to_owned(), entry.depth() == 0));
            }
            Ok(_) => {}
        }
        ensure!(
            found.len() <= MAX_FILES,
            "There are over {MAX_FILES} files. Give the folder of one job, or the files themselves."
        );
    }
    // A link such as `latest` leads to files that are listed already.
    found.sort_by_cached_key(|(path, _)| numbers::natural_order(&path.to_string_lossy()));
    let mut seen = HashSet::new();
    found.retain(|(path, _)| seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.clone())));
    Ok(found)
}

/// torchrun's `error.json` has the time of the error.
fn time_in_error_file(path: &Path) -> Option<Time> {
    let error: serde_json::Value =
        serde_json::from_slice(&fs::read(path.extension().filter(|it| *it == "json").map(|_| path)?).ok()?).ok()?;
    error.pointer("/message/extraInfo/timestamp")?.as_str()?.parse().ok()
}

/// A job's own log has the lines of all its ranks.
fn ranks_in_log(path: &Path, verdict: Finding, text: &str) -> Vec<Rank> {
    let time = time_in_error_file(path);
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

fn read(path: &Path, is_named: bool) -> Result<Vec<Rank>, PassedOver> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let ending = name.rsplit_once('.').map_or("", |(_, ending)| ending);
    if !is_named && OTHER_ENDINGS.contains(&ending) {
        return Err(passed_over(path, "is code, settings or weights, by its name.", false));
    }
    let error = match File::open(path).map_err(Into::into).and_then(|file| files::read("", file)) {
        Ok(Contents::Snapshot(analysed)) => {
            return Ok(vec![Rank::of_snapshot(analysed.report, &path.to_string_lossy())]);
        }
        Ok(Contents::Recording(recording)) => return Ok(Rank::of_recording(recording.records, recording.is_cut_short)),
        Ok(Contents::Log(_, text)) if is_own_output(&text) => {
            return Err(passed_over(path, "is one of vramscope's own reports.", false));
        }
        Ok(Contents::Log(verdict, text)) => return Ok(ranks_in_log(path, *verdict, &text)),
        Err(error) => error,
    };
    let row = |problem: String| Ok(vec![RankReport { problem: Some(problem), ..RankReport::default() }.into()]);
    let is_ours = name.starts_with("recording-");
    let is_empty = fs::metadata(path).is_ok_and(|about| about.len() == 0);
    match error.downcast_ref::<Problem>() {
        Some(problem) if is_named && *problem == message::no_message() => {
            row("This rank's file contains no out-of-memory error.".into())
        }
        _ if is_named => row(format!("This rank's file {error:#}")),
        Some(problem) if *problem == message::no_message() => Err(passed_over(path, NO_ERROR, false)),
        Some(problem) => Err(passed_over(path, format!("has no GPU error. {problem}"), false)),
        None if is_empty && !is_ours && !matches!(ending, "pickle" | "pkl") => Err(passed_over(path, NO_ERROR, false)),
        None if error.is::<NotText>() => Err(passed_over(path, "is not text, a snapshot or a recording.", false)),
        // A folder also has pickles of other things, and pages.
        None => Err(passed_over(path, format!("{error:#}"), is_ours || is_empty || files::is_damage(&error))),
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

pub fn report(paths: &[PathBuf]) -> Result<JobReport> {
    let mut skipped = Vec::new();
    let listed = list(paths, &mut skipped)?;
    let names: Vec<_> = listed.iter().map(|(path, _)| path.display().to_string()).collect();
    let found: Vec<_> = listed.par_iter().map(|(path, is_named)| read(path, *is_named)).collect();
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
            "No file in {} is a snapshot, a recording of GPU memory or a log with an out-of-memory error. To make such \
             a folder, run `vramscope run --record DIR -- COMMAND`.{}",
            paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>().join(", "),
            unread.unwrap_or_default()
        );
    }
    Ok(job_report(all, skipped, quiet_ranks))
}
