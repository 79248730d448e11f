//! The recorder behind `vramscope run --record`: a process of its own, which follows the command and ends with it.

use std::{
    fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use vramscope_analysis::ranks::folder::SUMMARY;
use vramscope_host::{
    live::{Live, SAMPLE_TIMEOUT},
    monitor::Monitor,
};
use vramscope_protocol::{
    process_id::ProcessId,
    ranks::JobReport,
    record::{Hello, Record},
    text::bounded,
};
use vramscope_render::shell::quote_path;
use vramscope_store::recording::Writer;
use vramscope_system::{is_alive, wait_until};

use crate::{job_files, output::remark};

/// A job may run for weeks, and its folder may be on a file system that many hosts share.
const PERIOD: Duration = Duration::from_millis(500);
const FLUSH_PERIOD: Duration = Duration::from_secs(5);
const DETAIL_PERIOD: Duration = Duration::from_secs(60);
/// A shell's prompt comes back when the command ends, and Slurm then ends what is left. So that is seen soon.
const POLL_PERIOD: Duration = Duration::from_millis(25);
const LAST_RANK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a reader waits for a recorder to notice that its command has ended.
const END_TIMEOUT: Duration = Duration::from_secs(3);
/// With so many records, a file is closed and the next begun.
const RECORDS_PER_FILE: usize = 50_000;

/// Starts the recorder for this process. Returns its folder, which no other host or task writes to.
pub fn start(shared: &Path) -> Result<PathBuf> {
    let own = vramscope_system::identify(std::process::id()).context("Cannot read /proc")?;
    let name =
        format!("{}-{:.0}-{}", vramscope_system::host_name().replace('/', "_"), vramscope_system::now(), own.pid);
    let folder = std::path::absolute(shared)?.join(name);
    fs::create_dir_all(&folder)
        .with_context(|| format!("Cannot write to {}. Give --record another folder", shared.display()))?;
    let mut recorder = Command::new("/proc/self/exe");
    recorder
        .arg0("vramscope")
        .arg("record-job")
        .arg(&folder)
        .arg(own.to_string())
        .stdin(Stdio::null())
        .stdout(Stdio::null());
    // It must be no child of the command, which may wait for all of those, and out of the reach of Ctrl-C.
    // SAFETY: this process has one thread, and the child makes only system calls.
    unsafe {
        recorder.pre_exec(|| match libc::fork() {
            -1 => Err(io::Error::last_os_error()),
            0 => rustix::process::setsid().map(drop).map_err(Into::into),
            _ => libc::_exit(0),
        })
    };
    recorder.status().context("Cannot start the recorder")?;
    Ok(folder)
}

/// A script's next line may read the folder while the recorder of an ended command still writes its last records.
pub fn await_ends(paths: &[PathBuf]) {
    let is_ending = |folder: &Path| -> Option<bool> {
        let name = folder.file_name()?.to_str()?.strip_prefix(&vramscope_system::host_name())?;
        let pid = name.rsplit_once('-')?.1.parse().ok()?;
        Some(!folder.join(SUMMARY).exists() && !vramscope_system::identify(pid).is_some_and(is_alive))
    };
    let inside = paths.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let folders: Vec<_> = inside.chain(paths.iter().cloned()).filter(|folder| folder.is_dir()).collect();
    wait_until(END_TIMEOUT, POLL_PERIOD, || folders.iter().all(|folder| is_ending(folder) != Some(true)));
}

pub fn record_job(folder: &Path, job: ProcessId) -> Result<()> {
    let is_interrupted = super::catch_interrupts()?;
    let (mut monitor, mut live) = (Monitor::default(), Live::default());
    (monitor.root, monitor.is_recording) = (Some(job.pid), true);
    let is_over = || !is_alive(job) || is_interrupted();
    for number in 1.. {
        let file = folder.join(format!("recording-{number:04}.jsonl.gz"));
        let stopped = || format!("The recording in {} has stopped, but the job continues", folder.display());
        if record_file(Writer::create(&file)?, &mut monitor, &mut live, &is_over).with_context(stopped)? {
            break;
        }
    }
    summarise(folder);
    Ok(())
}

/// Where each task or host has a recorder, all write to one log. So only rank 0's speaks, and those that found a fault.
fn is_worth_printing(report: &JobReport) -> bool {
    report.whole_size.is_none()
        || report.ranks.iter().any(|rank| rank.rank == Some(0) || rank.failure.is_some() || rank.leak.is_some())
}

fn summarise(folder: &Path) {
    let report = job_files::report(&[folder.into()]).ok();
    let summary = report.as_ref().map_or(vec!["No process was seen to hold GPU memory.".to_owned()], |report| {
        let highest = report.ranks.iter().max_by_key(|rank| rank.peak_bytes);
        let peak = highest.and_then(|rank| Some(bounded(rank.peak_bytes?, rank.peak_ceiling_bytes)));
        let peak = peak.map(|peak| format!("The highest peak was {peak}."));
        vramscope_render::ranks::summary(report).into_iter().chain(peak).collect()
    });
    let _ = fs::write(folder.join(SUMMARY), summary.join("\n") + "\n");
    if report.as_ref().is_none_or(is_worth_printing) {
        let shared = quote_path(folder.parent().unwrap_or(folder));
        remark(format!("vramscope: {} `vramscope report {shared}` shows the ranks of all hosts.", summary.join(" ")));
    }
}

/// True once the job is over, and false when the file is full.
fn record_file(
    mut writer: Writer,
    monitor: &mut Monitor,
    live: &mut Live,
    is_over: &dyn Fn() -> bool,
) -> io::Result<bool> {
    live.advance(monitor.sample(SAMPLE_TIMEOUT));
    let hello = monitor.hello();
    let mut records = vec![
        Record::Hello(Hello { recording: Some(format!("A job on {}", hello.host)), follows_job: true, ..hello }),
        Record::State(live.host_state.state()),
    ];
    let (mut flushed, mut detailed, mut written) = (None::<Instant>, Instant::now(), 0);
    let mut asking: Vec<JoinHandle<Vec<Record>>> = Vec::new();
    loop {
        written += records.len();
        records.iter().try_for_each(|record| writer.write(record))?;
        if flushed.is_none_or(|last| last.elapsed() >= FLUSH_PERIOD) {
            flushed = Some(Instant::now());
            writer.flush()?;
        }
        if written >= RECORDS_PER_FILE || wait_until(PERIOD, POLL_PERIOD, is_over) {
            // The ranks' ends, without which the recording counts as cut short. NVML may list a rank a little longer.
            wait_until(if is_over() { LAST_RANK_TIMEOUT } else { Duration::ZERO }, POLL_PERIOD, || {
                let records = live.advance(monitor.sample(SAMPLE_TIMEOUT));
                records.iter().try_for_each(|record| writer.write(record)).is_err()
                    || live.host_state.processes.is_empty()
            });
            return writer.flush().map(|()| is_over());
        }
        if asking.is_empty() && detailed.elapsed() >= DETAIL_PERIOD {
            detailed = Instant::now();
            let working =
                live.host_state.processes.values().filter(|process| process.attached && !process.memory.is_empty());
            let targets = working.filter_map(|process| live.target(process.id).ok());
            asking.extend(targets.map(|target| thread::spawn(move || super::record::ask(&target, false))));
        }
        records = live.advance(monitor.sample(5 * SAMPLE_TIMEOUT));
        records.extend(
            asking.extract_if(.., |thread| thread.is_finished()).flat_map(|thread| thread.join().unwrap_or_default()),
        );
    }
}
