//! The actions: a dry run, the question, the action itself, the report.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use vramscope_analysis::{
    actions::{ActionInfo, flow::Consent},
    advice::{FrontEnd, device_flag},
};
use vramscope_host::{
    park::SETTLING,
    runner::{ActionRunner, Checkpoint, Requester, Unfinished},
};
use vramscope_protocol::{
    action::{Action, ActionRequest, ActionState},
    action_kind::ActionKind,
    problem::Problem,
};
use vramscope_render::action::{ActionText, confirmation, lines};
use vramscope_store::history::History;

use crate::{
    arguments,
    output::{self, remark, say},
};

/// While a wake waits for room, it looks this often, and says who has it this often.
const POLL_PERIOD: Duration = Duration::from_millis(500);
const REMINDER_PERIOD: Duration = Duration::from_secs(60);

pub fn act(
    action: ActionKind,
    options: arguments::Act,
    holders: Vec<String>,
    json: bool,
    front_end: &FrontEnd,
) -> Result<()> {
    let target = match action.is_done_by_probe() || (action == ActionKind::Park && !options.yes) {
        true => super::attach::find_or_offer(options.pid, json)?,
        false => super::find(options.pid)?,
    };
    let request = ActionRequest {
        action,
        dry_run: options.dry_run,
        device: options.chosen.device,
        holders,
        ..ActionRequest::default()
    };
    let runner = ActionRunner::new(History::new(None));
    let requester = Requester::new("the command line");
    let show =
        |report: &Action| if json { output::json(report) } else { lines(report, front_end).into_iter().for_each(say) };
    let mut told = None;
    let mut perform = |request: &ActionRequest, is_interrupted: &dyn Fn() -> bool| {
        let go_on = |report: &Action| {
            if report.waiting_for.is_some()
                && told.replace(report.waiting_for.clone()).as_ref() != Some(&report.waiting_for)
            {
                remark(format!("{} Ctrl-C cancels.", report.headline()));
            }
            !is_interrupted()
        };
        runner.perform(&target, request.clone(), &requester, go_on, Unfinished::IsCancelled)
    };

    if let Some(wait) = options.wait.filter(|_| !options.dry_run) {
        show(&when_there_is_room(wait, |dry_run| perform(&ActionRequest { dry_run, ..request.clone() }, &|| false))?);
        return Ok(());
    }
    let device = device_flag(request.device.as_ref());
    let advise = |mut problem: Problem| {
        if problem.is_no_room() && !json {
            problem.detail +=
                &format!(" To wait for free memory, run `vramscope wake {}{device} --wait 1h`.", options.pid);
        }
        problem
    };
    let send = |request: ActionRequest| -> Result<Action> {
        match request.dry_run {
            true => Ok(perform(&request, &|| false).map_err(advise)?),
            false => Ok(perform(&request, &super::catch_interrupts()?).map_err(advise)?),
        }
    };
    let confirm = |plan: &Action| {
        confirmation(plan, front_end).into_iter().for_each(remark);
        super::confirm(action.command())
    };
    let consent = if options.yes { Consent::Given } else { Consent::Asked };
    let report = consent.carry_out(request, target.process.is_running_rank(), send, confirm)?;
    if report.state != ActionState::Done {
        if json {
            output::json(&report);
        }
        bail!(report.headline());
    }
    show(&report);
    match report.skipped.filter(|_| !report.dry_run) {
        Some(why) => bail!("The {} was skipped. {why}", action.command()),
        None => Ok(()),
    }
}

/// `wake` is told whether to make only a dry run.
fn when_there_is_room(
    wait: Duration,
    mut wake: impl FnMut(bool) -> Result<Action, Problem>,
) -> Result<Action, Problem> {
    let started = Instant::now();
    let mut reminded = None::<Instant>;
    let mut crowded = None::<Instant>;
    loop {
        let is_late = started.elapsed() >= wait;
        let is_settled = is_late || crowded.is_none_or(|last| last.elapsed() >= SETTLING);
        match wake(true).and_then(|plan| if is_settled { wake(false) } else { Ok(plan) }) {
            Err(problem) if problem.is_no_room() && !is_late => {
                crowded = Some(Instant::now());
                if reminded.is_none_or(|last| last.elapsed() >= REMINDER_PERIOD) {
                    reminded = crowded;
                    remark(format!("{problem} Waiting for free memory. Press Ctrl-C to stop."));
                }
            }
            Ok(plan) if plan.dry_run => {}
            outcome => return outcome,
        }
        thread::sleep(POLL_PERIOD);
    }
}

/// The child that `ActionRunner` starts to call the driver.
pub fn checkpoint(job: &str) -> Result<()> {
    let job: Checkpoint = serde_json::from_str(job)?;
    let gone = Problem::not_found(format!("PID {} has exited or left the GPU.", job.process.pid));
    let target = super::find(job.process.pid).ok().filter(|target| target.process.id == job.process).ok_or(gone);
    output::json(&target.and_then(|target| job.perform_here(&target)));
    Ok(())
}
