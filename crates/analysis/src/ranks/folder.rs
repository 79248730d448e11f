//! Which files of a job's folder are read. The command line and the page follow the same rules.

/// A folder with more is probably the wrong one.
pub const MAX_FILES: usize = 20_000;
pub const MAX_DEPTH: usize = 8;
/// What `run --record` writes at the end, which is no rank's file.
pub const SUMMARY: &str = "summary.txt";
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

pub fn ending(name: &str) -> &str {
    name.rsplit('/').next().and_then(|name| name.rsplit_once('.')).map_or("", |(_, ending)| ending)
}

/// Whether the file is code, settings or weights, by its name.
pub fn is_of_other_kind(name: &str) -> bool {
    OTHER_ENDINGS.contains(&ending(name))
}

pub fn too_many_files() -> String {
    format!("There are over {MAX_FILES} files. Give the folder of one job, or the files themselves.")
}
