//! `vramscope run`. It becomes the command, so the PID, the signals and the exit status are the command's own.

use std::{
    env,
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    path::Path,
    process::{self, Command},
};

use anyhow::{Context, Result};
use vramscope_host::package::{self, INJECTION_VARIABLE as INJECTION};
use vramscope_protocol::{
    lines::STACKS_COST,
    rescue::{RescueChange, RescueSettings},
};
use vramscope_render::typed::{rescue_change, rescue_variable};

use crate::output::remark;

/// How libtorch names C++ frames.
const SYMBOLS: &str = "TORCH_SYMBOLIZE_MODE";
const QUIET: &str = "VRAMSCOPE_QUIET";

pub struct Options<'a> {
    pub stacks: bool,
    pub quiet: bool,
    pub peak: bool,
    pub batch: Option<u64>,
    pub rescue: RescueChange,
    pub record: Option<&'a Path>,
}

/// The variables that give a probe these settings. Those that are set already are checked, since a probe cannot refuse
/// to start for them.
fn rescue_variables(change: RescueChange) -> Result<Vec<(String, String)>> {
    let time = |seconds: Option<f64>| seconds.map(|seconds| format!("{}ms", (1000.0 * seconds).round()));
    let texts = [
        ("rescue", change.rescue.map(|level| level.word().into())),
        ("idle", time(change.idle_seconds)),
        ("wait", time(change.wait_seconds)),
        ("spill", change.spill_bytes.map(|bytes| format!("{bytes}B"))),
        ("park-after", time(change.park_after_seconds)),
    ];
    let given: Vec<_> = texts.into_iter().filter_map(|(flag, text)| Some((rescue_variable(flag), text?))).collect();
    let inherited = |flag: &str| {
        let name = rescue_variable(flag);
        env::var(&name).ok().filter(|_| given.iter().all(|(other, _)| *other != name))
    };
    RescueSettings::default().changed(rescue_change(inherited, rescue_variable)?)?.changed(change)?;
    Ok(given)
}

pub fn run(command: &[OsString], Options { stacks, quiet, peak, batch, rescue, record }: Options) -> Result<()> {
    let package = package::folder()?;
    let site = format!("{package}/_site");
    let library = format!("{package}/libvramscope.so");
    let before = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
    let paths = env::join_paths([site.into()].into_iter().chain(before.iter().flat_map(env::split_paths))).context(
        "vramscope is installed under a path that cannot be used in PYTHONPATH. Install vramscope elsewhere",
    )?;
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]).env("PYTHONPATH", paths).envs(rescue_variables(rescue)?);
    // A probe that waits for the driver names its own library there, and its children inherit that.
    let is_ours = |taken: &str| taken == library || taken.ends_with("/_native.abi3.so");
    match env::var(INJECTION).ok().filter(|taken| !taken.is_empty() && !is_ours(taken)) {
        Some(taken) => {
            remark(format!("vramscope: {INJECTION} is set to {taken}, so only Python processes get a probe."))
        }
        None => _ = program.env(INJECTION, library),
    }
    let is_quiet = quiet || env::var_os(QUIET).is_some_and(|value| value != "0" && !value.is_empty());
    program.env(QUIET, if is_quiet { "1" } else { "0" });
    if peak {
        program.env("VRAMSCOPE_PEAK", batch.map(|batch| batch.to_string()).unwrap_or_default());
    }
    if stacks {
        remark(format!("vramscope: {STACKS_COST}"));
        program.env("VRAMSCOPE_STACKS", "1").env(SYMBOLS, env::var_os(SYMBOLS).unwrap_or("fast".into()));
    }
    if let Some(shared) = record {
        // A job that has waited in the queue is not refused for this.
        if Path::new(&command[0]).ends_with("srun") {
            remark(
                "vramscope: This recorder cannot see the tasks that srun starts, so only their errors are kept. To \
                 record their memory too, put `vramscope run --record DIR --` after srun and its options.",
            );
        }
        // The evidence of errors goes there too.
        program.env("VRAMSCOPE_DATA_DIR", super::record_job::start(shared)?);
    }
    let error = program.exec();
    remark(format!(
        "vramscope: Cannot run {:?}: {error}. Give the command as you would without vramscope.",
        command[0]
    ));
    // A shell's statuses for the same two failures.
    process::exit(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}
