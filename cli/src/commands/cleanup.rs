//! `vramscope cleanup`.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use vramscope_analysis::idle::Activity;
use vramscope_host::{
    cleanup::{Cleaner, VisibleDevices},
    runner::{ActionRunner, Requester},
};
use vramscope_protocol::{
    action_kind::ActionKind,
    cleanup::{Cleanup, CleanupRequest},
};
use vramscope_render::cleanup::{attachable, lines, steps};
use vramscope_store::history::History;

use crate::{
    arguments,
    output::{self, remark, say},
};

/// A server writes every two seconds. One that has not for this long has stopped.
const STALE: Duration = Duration::from_secs(8);

pub fn cleanup(options: arguments::Cleanup, json: bool) -> Result<()> {
    let request = CleanupRequest {
        need_bytes: options.need,
        idle_seconds: Some(options.idle.as_secs_f64()),
        up_to: options.up_to,
        wait_seconds: options.wait.map_or(0.0, |wait| wait.as_secs_f64()),
        pids: options.pid,
        users: options.user,
        notebooks: options.notebooks,
        exclude: options.exclude,
        device: options.device,
        dry_run: options.dry_run,
    };
    let history = History::new(options.kept.data_dir.as_deref());
    let runner = ActionRunner::new(history.clone());
    let server_idleness = |process, must_be_fresh: bool| {
        let (asked, deadline) = (vramscope_system::now(), Instant::now() + STALE);
        loop {
            let Ok(Some((seen, since))) = history.idleness(process) else { return Activity::Unknown };
            if (asked - seen).abs() > STALE.as_secs_f64() || Instant::now() > deadline {
                return Activity::Unknown;
            } else if !must_be_fresh || seen >= asked {
                return Activity::seen(since);
            }
            thread::sleep(Duration::from_millis(50));
        }
    };
    let approve = |plan: &Cleanup| {
        for line in ["The plan:".into()].into_iter().chain(steps(plan)) {
            if json { remark(line) } else { say(line) }
        }
        let is_harmless = plan.steps.iter().all(|step| step.action == ActionKind::EmptyCache);
        if options.yes || is_harmless { Ok(()) } else { super::confirm("cleanup") }
    };
    let has_declined = std::cell::Cell::new(false);
    let may_attach = |plan: &Cleanup| {
        if options.yes {
            return true;
        }
        attachable(plan).into_iter().for_each(remark);
        let is_agreed = super::confirm("cleanup").is_ok();
        if !is_agreed {
            has_declined.set(true);
            remark("Nothing is attached to. To attach without being asked, add --yes.");
        }
        is_agreed
    };
    let cleaner = Cleaner::new(request, &runner, Requester::new("vramscope cleanup"), &server_idleness);
    let report = cleaner.asking_to_attach(&may_attach).among(VisibleDevices::from_environment()).run(approve)?;
    if json {
        output::json(&report)
    } else {
        lines(&report).into_iter().for_each(say)
    }
    if !report.met && (has_declined.get() || !report.attachable.is_empty()) {
        bail!(
            "There is not enough free memory for --need, but kernels that have no probe may have more to give. \
             Run this with --yes, and with no --dry-run, to attach to them."
        );
    } else if !report.met {
        let stronger = if options.up_to == ActionKind::Kill { "" } else { ", or allow a stronger action with --up-to" };
        bail!("There is not enough free memory for --need. Lower --idle or add --wait{stronger}.");
    }
    Ok(())
}
