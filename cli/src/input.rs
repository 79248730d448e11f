//! Reads a snapshot or a recording that the command line names.

use std::{fs::File, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use vramscope_analysis::{
    names::distinct_names,
    snapshot::pickle::{Fault, MAX_BYTES},
};
use vramscope_render::shell::quote_path;
use vramscope_store::files::{self, Contents};

/// The file's name, with as many of its folders as tell it apart from the `other` file.
pub fn name_of(path: &Path, other: Option<&Path>) -> String {
    let paths: Vec<_> = [path].into_iter().chain(other).map(Path::to_string_lossy).collect();
    distinct_names(&paths.iter().map(AsRef::as_ref).collect::<Vec<_>>())[0].into()
}

pub fn read_file(path: &Path) -> Result<Contents> {
    read_beside(path, None)
}

/// With a progress bar, where standard error is a terminal.
pub fn read_beside(path: &Path, other: Option<&Path>) -> Result<Contents> {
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
    files::read(&name_of(path, other), bar.wrap_read(file)).map_err(|error| anyhow!("{} {error:#}", path.display()))
}

pub fn refuse_log(path: &Path) -> anyhow::Error {
    anyhow!("{0} is a log that contains an out-of-memory error. Run `vramscope explain {0}`.", quote_path(path))
}
