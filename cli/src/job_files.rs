//! Finds the files of a job's ranks, and reads them on every core.

use std::{
    collections::HashSet,
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use rayon::prelude::*;
use vramscope_analysis::ranks::{
    folder::{MAX_DEPTH, MAX_FILES, SUMMARY, too_many_files},
    numbers,
};
use vramscope_protocol::ranks::{JobReport, PassedOver};
use vramscope_store::job::{self, passed_over};
use walkdir::WalkDir;

pub fn is_job(paths: &[PathBuf]) -> bool {
    paths.len() > 1 || paths.iter().any(|path| path.is_dir())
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
                skipped.push(passed_over(
                    &error.path().unwrap_or(Path::new("")).to_string_lossy(),
                    reason,
                    cause.is_some(),
                ));
            }
            Ok(entry) if entry.file_type().is_dir() && entry.depth() == MAX_DEPTH => {
                skipped.push(passed_over(
                    &entry.path().to_string_lossy(),
                    format!("is {MAX_DEPTH} folders deep. Give it by name."),
                    true,
                ));
            }
            Ok(entry) if entry.file_type().is_file() && (entry.depth() == 0 || entry.file_name() != SUMMARY) => {
                found.push((entry.path().to_owned(), entry.depth() == 0));
            }
            Ok(_) => {}
        }
        ensure!(found.len() <= MAX_FILES, too_many_files());
    }
    // A link such as `latest` leads to files that are listed already.
    found.sort_by_cached_key(|(path, _)| numbers::natural_order(&path.to_string_lossy()));
    let mut seen = HashSet::new();
    found.retain(|(path, _)| seen.insert(fs::canonicalize(path).unwrap_or_else(|_| path.clone())));
    Ok(found)
}

pub fn report(paths: &[PathBuf]) -> Result<JobReport> {
    let mut skipped = Vec::new();
    let read =
        |(path, is_named): &(PathBuf, bool)| job::read(path.display().to_string(), *is_named, || File::open(path));
    let files = list(paths, &mut skipped)?.par_iter().map(read).collect();
    let given: Vec<_> = paths.iter().map(|path| path.to_string_lossy()).collect();
    job::report(&given.join(", "), files, skipped)
}
