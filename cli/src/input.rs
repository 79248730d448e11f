//! Reads a snapshot or a recording that the command line names.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use vramscope_analysis::snapshot::pickle::{Fault, MAX_BYTES};
use vramscope_render::shell::quote_path;
use vramscope_store::files::{self, Contents};

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// With a progress bar, where standard error is a terminal.
pub fn read_file(path: &Path) -> Result<Contents> {
    let unreadable = || format!("Cannot read {}", path.display());
    let file = File::open(path).with_context(unreadable)?;
    let (length, is_folder) = file.metadata().map(|about| (about.len(), about.is_dir())).with_context(unreadable)?;
    if is_folder {
        bail!("{} is a folder. Give the path of a snapshot or a recording.", path.display());
    }
    if length > MAX_BYTES {
        bail!("{} {}", path.display(), Fault::TooLarge);
    }
    let style = ProgressStyle::with_template("Reading {wide_bar} {percent:>3}%")?;
    let bar = ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear);
    files::read(&name_of(path), bar.wrap_read(file)).map_err(|error| anyhow!("{} {error:#}", path.display()))
}

pub fn refuse_log(path: &Path) -> anyhow::Error {
    anyhow!("{0} is a log that contains an out-of-memory error. Run `vramscope explain {0}`.", quote_path(path))
}
