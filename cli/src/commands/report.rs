//! `vramscope report`.

use std::{
    fs::{self, File},
    io::Read,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;
use vramscope_analysis::{
    findings::trend,
    report::{CUT_SHORT, line_changes, recording_report},
};
use vramscope_protocol::{
    finding::FindingKind,
    ranks::{JobReport, PassedOver, RankReport},
    report::Report,
    text::{bounded, printable, size},
};
use vramscope_render::ranks;
use vramscope_store::files::Contents;

use crate::{
    arguments, input, job_files,
    output::{self, remark},
};

/// Enough of a page to have its title, whatever the name in it.
const PAGE_HEAD_BYTES: u64 = 4096;

/// With `may_differ`, a file of one GPU is taken whatever that one's number.
fn report_of(path: &Path, other: Option<&Path>, device: Option<u32>, may_differ: bool) -> Result<Report> {
    let mut report = match input::read_beside(path, other)? {
        Contents::Snapshot(analysed) => analysed.report,
        Contents::Log(..) => return Err(input::refuse_log(path)),
        Contents::Recording(recording) => {
            recording_report(input::name_of(path, other), recording.records, recording.is_cut_short)
        }
    };
    if let Some(device) = device.filter(|_| !may_differ || report.devices.len() != 1) {
        let known: Vec<_> = report.devices.iter().map(|one| one.device).collect();
        if !known.contains(&device) {
            bail!("{} has no GPU {device}. Its GPUs are {known:?}.", path.display());
        }
        report.devices.retain(|one| one.device == device);
        report.findings.retain(|one| one.device == Some(device));
    }
    Ok(report)
}

pub fn report(mut options: arguments::Report, json: bool) -> Result<()> {
    // In `report --html FILE`, the one name is that of the file to read.
    if options.file.is_empty() {
        options.file.push(options.html.as_mut().and_then(Option::take).context("Give the file to report on.")?);
    }
    if job_files::is_job(&options.file) {
        ensure!(
            options.against.is_none() && options.device.is_none(),
            "--against and --device work with one file. Give only one file."
        );
        super::record_job::await_ends(&options.file);
        let report = job_files::report(&options.file)?;
        let page = || vramscope_render::report::document("Ranks", ranks::markup(&report));
        print(&options, "ranks", page, json.then_some(&report), || ranks::lines(&report))?;
        return check_job(&report, &options);
    }
    let mut report = report_of(&options.file[0], options.against.as_deref(), options.device, false)?;
    if let Some(earlier) = &options.against {
        let earlier = report_of(earlier, Some(&options.file[0]), options.device, true)?;
        if earlier.devices.iter().any(|device| device.lines.is_empty() && device.in_use_bytes > Some(0)) {
            report
                .notes
                .push(format!("{} has no stacks, so only the sum of the changes can be compared.", earlier.name));
        }
        report.changes = Some(line_changes(&report, &earlier));
        report.against = Some(earlier.name);
    }
    let page = || vramscope_render::report::page(&report);
    let name = input::name_of(&options.file[0], None);
    print(&options, &name, page, json.then_some(&report), || vramscope_render::report::lines(&report))?;
    check(&report, &options)
}

fn print(
    options: &arguments::Report,
    name: &str,
    page: impl Fn() -> String,
    as_json: Option<&impl Serialize>,
    lines: impl Fn() -> Vec<String>,
) -> Result<()> {
    if options.html == Some(Some("-".into())) {
        return output::whole(&page());
    }
    if let Some(chosen) = options.html.clone() {
        let path = chosen.unwrap_or_else(|| format!("{name}.html").into());
        check_replaceable(&path)?;
        fs::write(&path, page()).with_context(|| format!("Cannot write {}. Choose another path", path.display()))?;
        remark(format!("Wrote {}.", path.display()));
    }
    let as_text = || Ok(lines().iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n"));
    output::whole(&as_json.map_or_else(as_text, serde_json::to_string)?)
}

/// Every rank must pass, and so must have something to be checked by.
fn check_job(report: &JobReport, options: &arguments::Report) -> Result<()> {
    if !options.fail_on_leak && options.max_peak.is_none() {
        return Ok(());
    }
    let name = |rank: &RankReport| match rank.files.as_slice() {
        [only] => only.clone(),
        several => format!("the rank of {}", several.join(" and ")),
    };
    for rank in &report.ranks {
        let name = name(rank);
        ensure!(!options.fail_on_leak || rank.leak.is_none(), "{name} has a leak, and --fail-on-leak was given.");
        if let Some((peak, limit)) = rank.peak_bytes.zip(options.max_peak) {
            ensure!(peak <= limit, "The peak in {name} is {}, over the --max-peak of {}.", size(peak), size(limit));
        }
    }
    for rank in &report.ranks {
        let name = name(rank);
        ensure!(!rank.is_cut_short, "{name} cannot be checked. {CUT_SHORT}");
        ensure!(!options.fail_on_leak || rank.can_tell_leaks, "{name} has too little data to be checked for leaks.");
        if let Some(limit) = options.max_peak {
            let peak = rank.peak_bytes.with_context(|| format!("{name} has no peak to check"))?;
            check_ceiling(&format!("in {name}"), peak, rank.peak_ceiling_bytes, limit)?;
        }
    }
    if let Some(PassedOver { file, reason, .. }) = report.passed_over.iter().find(|one| one.may_matter) {
        bail!("The job cannot be checked, because {file} {reason}");
    }
    ensure!(
        report.whole_size.is_none(),
        "The job cannot be checked, because some of its ranks have no snapshot or recording."
    );
    Ok(())
}

/// A peak that was only sampled may have been higher.
fn check_ceiling(place: &str, peak_bytes: u64, ceiling_bytes: Option<u64>, limit: u64) -> Result<()> {
    let why = match ceiling_bytes {
        Some(bytes) if bytes <= limit => return Ok(()),
        Some(_) => "Record one process, from its start.",
        None => {
            "That is a lower bound, since a short peak may be missing. It takes a snapshot with a trace, or a whole \
             recording of a process that has a probe, uses PyTorch, JAX or a CUDA pool, and is not killed."
        }
    };
    bail!("The peak {place} is {}, so --max-peak cannot pass. {why}", bounded(peak_bytes, ceiling_bytes))
}

/// `report --html *.pickle` makes the first snapshot the page's name.
fn check_replaceable(page: &Path) -> Result<()> {
    if fs::metadata(page).is_ok_and(|about| about.is_file() && about.len() > 0) {
        let mut start = Vec::new();
        let is_read = File::open(page).and_then(|file| file.take(PAGE_HEAD_BYTES).read_to_end(&mut start)).is_ok();
        ensure!(
            is_read && vramscope_render::report::is_page(&String::from_utf8_lossy(&start)),
            "--html would overwrite {}, which is not one of vramscope's reports. Choose another name.",
            page.display()
        );
    }
    Ok(())
}

/// The checks that fail a CI job.
fn check(report: &Report, options: &arguments::Report) -> Result<()> {
    let mut faults = Vec::new();
    if options.fail_on_leak && report.findings.iter().any(|finding| finding.kind == FindingKind::Leak) {
        faults.push("There is a leak, and --fail-on-leak was given.".into());
    }
    let highest = report.devices.iter().max_by_key(|device| device.peak_bytes);
    if let Some((device, limit)) = highest.zip(options.max_peak).filter(|(device, limit)| device.peak_bytes > *limit) {
        let (peak, limit) = (size(device.peak_bytes), size(limit));
        faults.push(format!("The peak on GPU {} is {peak}, over the --max-peak of {limit}.", device.device));
    }
    // A check that could not have failed must not pass.
    let lacks_peak = options.max_peak.is_some() && !report.devices.iter().any(|device| device.can_tell_peak);
    let lacks_leaks = options.fail_on_leak && !report.devices.iter().any(|device| device.can_tell_leaks);
    if faults.is_empty() && (lacks_peak || lacks_leaks) {
        faults.push(format!("{} {}", report.name, missing_evidence(report)));
    }
    ensure!(faults.is_empty(), faults.join(" "));
    let is_checked = options.fail_on_leak || options.max_peak.is_some();
    ensure!(!is_checked || !report.is_cut_short, "{} cannot be checked. {CUT_SHORT}", report.name);
    for (device, limit) in report
        .devices
        .iter()
        .filter(|it| it.peak_bytes > 0 || it.can_tell_peak)
        .filter_map(|it| Some((it, options.max_peak?)))
    {
        check_ceiling(&format!("on GPU {}", device.device), device.peak_bytes, device.peak_ceiling_bytes, limit)?;
    }
    Ok(())
}

fn missing_evidence(report: &Report) -> String {
    let seen = report.devices.iter().find(|device| device.can_tell_peak);
    match seen {
        Some(device) if device.event_count > 0 => {
            "has too short a trace to be checked for leaks. Record at least three rounds of the program's loop.".into()
        }
        Some(_) => {
            format!("is too short to be checked for leaks. Record a process for over {} s.", trend::LEAST_SECONDS)
        }
        None if report.devices.iter().any(|device| !device.has_timeline()) => {
            "has no trace, so its peak and leaks cannot be checked. Call torch.cuda.memory._record_memory_history() \
             before the work."
                .into()
        }
        None => {
            "shows no GPU memory, so there is nothing to check. Create the file while the program runs on a GPU.".into()
        }
    }
}
