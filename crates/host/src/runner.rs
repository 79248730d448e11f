//! The one way in which a command, a route or a cleanup does an action: logged, by the probe or from outside.

use std::{
    env,
    os::unix::process::CommandExt,
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use rustix::process::{geteuid, getppid};
use serde::{Deserialize, Serialize};
use vramscope_analysis::actions::{ActionInfo, HostAction, Runs, check_request};
use vramscope_protocol::{
    action::{Action, ActionRequest, ActionState, Asked, Trigger},
    action_kind::ActionKind,
    device::DeviceRef,
    past::Logged,
    problem::{Problem, Result},
    process_id::ProcessId,
};
use vramscope_store::history::{ActionOutcome, History, OpenEntry};

use crate::{
    kill::kill,
    park,
    reports::Reports,
    target::{Target, resolve},
};

/// Several times what the largest GPU takes to be parked, after a wait for its lock.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(480);

/// Who asks, as the log and the owner are told.
#[derive(Clone)]
pub struct Requester {
    by: String,
    /// With one, the owner may not be looking.
    trigger: Option<Trigger>,
}

impl Requester {
    /// This process's user, by some way in.
    pub fn new(way: &str) -> Self {
        let user = vramscope_system::user_name(geteuid().as_raw());
        let behind = env::var("SUDO_USER").ok().filter(|behind| *behind != user && geteuid().is_root());
        Self { by: format!("{}, by {way}", behind.map_or(user, |behind| format!("{behind} as root"))), trigger: None }
    }

    /// A trigger that is set already stays.
    pub fn triggered_by(self, trigger: Trigger) -> Self {
        Self { trigger: self.trigger.or(Some(trigger)), ..self }
    }
}

/// What becomes of an action that is still waiting when its caller stops following it.
#[derive(PartialEq)]
pub enum Unfinished {
    Stays,
    IsCancelled,
}

/// What the child that calls the driver is to do.
#[derive(Serialize, Deserialize)]
pub struct Checkpoint {
    pub process: ProcessId,
    pub action: ActionKind,
    pub device: Option<DeviceRef>,
    pub asked: Option<Asked>,
}

impl Checkpoint {
    pub fn perform_here(self, target: &Target) -> Result<Action> {
        match self.action {
            ActionKind::Park => park::park(target, self.asked),
            _ => park::wake(target, self.device.as_ref(), self.asked),
        }
    }

    /// In a child, so that a server never starts CUDA, and Ctrl-C does not cut a restore in two.
    fn perform_in_child(&self) -> Result<Action> {
        let mut child = Command::new("/proc/self/exe");
        child.arg0("vramscope").arg("checkpoint").arg(serde_json::json!(self).to_string()).process_group(0);
        child.env_remove("CUDA_VISIBLE_DEVICES").env_remove("CUDA_INJECTION64_PATH").stdin(Stdio::null());
        let (sender, ended) = mpsc::channel();
        thread::spawn(move || sender.send(child.output()));
        let answer = ended
            .recv_timeout(CHECKPOINT_TIMEOUT)
            .ok()
            .and_then(|output| serde_json::from_slice(&output.ok()?.stdout).ok());
        answer.unwrap_or_else(|| {
            let pid = self.process.pid;
            Err(Problem::refused(format!(
                "The driver's calls did not finish. If `vramscope ps` shows that the wake is waiting for memory, it goes on \
                 by itself. Otherwise, run `vramscope wake {pid}` to recover the process."
            )))
        })
    }
}

pub struct ActionRunner {
    pub reports: Reports,
    log: History,
}

impl ActionRunner {
    pub fn new(log: History) -> Self {
        Self { reports: Reports::default(), log }
    }

    /// Follows the action until it is over, or until `go_on` says no. One that failed is an error.
    pub fn perform(
        &self,
        target: &Target,
        request: ActionRequest,
        requester: &Requester,
        go_on: impl FnMut(&Action) -> bool,
        unfinished: Unfinished,
    ) -> Result<Action> {
        let request = check_request(request)?;
        if request.dry_run {
            return follow_or_cancel(target, self.start(target, request, None)?, go_on, unfinished);
        }
        let (process, action) = (&target.process, request.action);
        let is_its_own = getppid().is_some_and(|parent| parent.as_raw_pid() as u32 == process.pid);
        let is_anothers = process.user != vramscope_system::user_name(geteuid().as_raw());
        let asked = Asked {
            by: if is_its_own { "the process itself".into() } else { requester.by.clone() },
            entry: uuid::Uuid::new_v4().simple().to_string(),
            trigger: requester.trigger,
            is_announced: !is_its_own && (requester.trigger.is_some() || is_anothers || !action.is_done_by_probe()),
        };
        let logged = Logged {
            time: vramscope_system::now(),
            process: process.id,
            name: process.name.clone(),
            user: process.user.clone(),
            action,
            device: request.device.clone(),
            by: asked.by.clone(),
            state: ActionState::Running,
            ..Logged::default()
        };
        let mut written = self.log.log(&asked.entry, &logged);
        let started = self.start(target, request, Some(asked.clone()));
        if let Ok(action) = &started {
            written = written.and_then(|()| self.log.log_accepted(&asked.entry, &action.id));
        }
        let is_accepted = started.is_ok();
        let mut outcome = started.and_then(|action| follow_or_cancel(target, action, go_on, unfinished));
        // Its process does not answer, and may still do it.
        if !(is_accepted && outcome.as_ref().is_err_and(Problem::is_no_answer)) {
            written = written.and_then(|()| log_outcome(&self.log, &asked.entry, &logged, &outcome));
        }
        if let (Err(error), Ok(report)) = (written, &mut outcome) {
            report.notes.push(format!("The action could not be logged in {}: {error:#}.", self.log.path().display()));
        }
        if let Some(action) = outcome.as_ref().ok().filter(|action| !action.state.is_over()).cloned() {
            let (log, target) = (self.log.clone(), target.clone());
            thread::spawn(move || log_outcome(&log, &asked.entry, &logged, &target.follow(action, |_| true)));
        }
        outcome
    }

    /// Finds out how the actions ended whose askers did not stay to see it.
    pub fn resolve_open_entries(&self, find: impl Fn(ProcessId) -> Option<Target>) {
        for OpenEntry { entry, action, logged } in self.log.open_entries().unwrap_or_default() {
            let unseen =
                |why: &str| ActionOutcome::from(&Problem::refused(format!("{why} before the result was known.")));
            let outcome = match action.filter(|_| logged.action.is_done_by_probe()) {
                _ if !vramscope_system::is_alive(logged.process) => match logged.action {
                    ActionKind::Kill => ActionOutcome { state: ActionState::Done, ..ActionOutcome::default() },
                    _ => unseen("The process ended"),
                },
                Some(id) => match find(logged.process).map(|target| target.action(&id)) {
                    Some(Ok(report)) => ActionOutcome::from(&report),
                    Some(Err(problem)) if problem.is_not_found() => {
                        unseen("The probe discarded its record of the action")
                    }
                    _ => continue,
                },
                None if vramscope_system::now() - logged.time > 2.0 * CHECKPOINT_TIMEOUT.as_secs_f64() => {
                    unseen("The command that requested the action ended")
                }
                None => continue,
            };
            let _ = self.log.log_outcome(&entry, &logged, &outcome, false);
        }
    }

    fn start(&self, target: &Target, request: ActionRequest, asked: Option<Asked>) -> Result<Action> {
        let Runs::OnHost(action) = request.action.definition().runs else { return target.start(request, asked) };
        target.check_permission()?;
        let plan = self.reports.plan(target.process.id, &request)?;
        let device = resolve(request.device.clone(), &target.devices)?;
        let job = Checkpoint { process: target.process.id, action: request.action, device, asked };
        let report = match action {
            HostAction::Kill => kill(target, &request, plan),
            HostAction::Park | HostAction::Wake if request.dry_run => job.perform_here(target),
            HostAction::Park | HostAction::Wake => job.perform_in_child(),
        };
        Ok(self.reports.keep(report?))
    }
}

fn follow_or_cancel(
    target: &Target,
    action: Action,
    go_on: impl FnMut(&Action) -> bool,
    unfinished: Unfinished,
) -> Result<Action> {
    let action = target.follow(action, go_on)?;
    if action.state.is_over() || unfinished == Unfinished::Stays {
        return Ok(action);
    }
    match target.cancel(&action.id) {
        Err(problem) if problem.is_no_answer() => Err(Problem::no_answer(format!(
            "PID {} does not answer, so the action could not be cancelled, and may run when the process continues. \
             Check `vramscope log` for the result.",
            target.process.pid
        ))),
        // One that has started is seen through, since it may be moving the user's data.
        Err(_) => target.follow(action, |_| true),
        cancelled => cancelled,
    }
}

fn log_outcome(log: &History, entry: &str, logged: &Logged, outcome: &Result<Action>) -> anyhow::Result<()> {
    let has_gone = outcome.is_err() && !vramscope_system::is_alive(logged.process);
    log.log_outcome(entry, logged, &outcome.as_ref().map_or_else(ActionOutcome::from, ActionOutcome::from), !has_gone)
}
