//! Finds each action its moment, and runs it then.
//!
//! A kernel runs actions between cells, and a script that calls `safe_point()` does so there. Any other Python program
//! is interrupted between two instructions or, if its main thread is blocked, the worker acts for it.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use vramscope_analysis::{
    actions::{ActionInfo, Timing},
    plans::Moment,
};
use vramscope_protocol::action::ActionState;

use crate::{
    IN_ENGINE, Probe,
    engine::{Engine, INTERRUPT_TIMEOUT, RunContext},
    job::Job,
    lock,
    program::{Activity, Program},
    state::{Entry, SafePoints},
};

/// An action with finalizers to run waits this long for the main thread, which may be in one long native call.
const FINALIZER_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than a step takes, even with gradients that are accumulated.
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
const TASK_TIMEOUT: Duration = Duration::from_secs(2);
const TASK_NOT_ENDED: &str = "The task is cancelled. Its memory is freed when the event loop ends the task.";

/// Who asks for a search or an action.
#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Program,
    Watcher,
}

impl Probe {
    pub(crate) fn context(&self, caller: Caller, moment: Moment) -> RunContext {
        let state = self.state();
        let activity = match (state.safe_points, caller) {
            (SafePoints::BetweenCells, _) => Activity::Notebook,
            (_, Caller::Program) => Activity::OwnCall,
            (_, Caller::Watcher) => Activity::Interrupted,
        };
        let is_running = activity != Activity::Notebook || (state.cell_running && caller == Caller::Watcher);
        RunContext {
            moment,
            beside_cell: state.cell_running && moment == Moment::Aside,
            is_idle_kernel: state.safe_points == SafePoints::BetweenCells && !state.cell_running,
            activity,
            is_running,
            is_running_rank: is_running && caller == Caller::Watcher && state.is_rank(),
        }
    }

    /// The moment at which a watcher's action would run.
    pub(crate) fn expected_moment(&self) -> Moment {
        match self.state().safe_points {
            SafePoints::Never if self.program.can_be_interrupted() => Moment::Interrupted,
            SafePoints::Never => Moment::Aside,
            SafePoints::BetweenCells | SafePoints::WhenCalled => Moment::Chosen,
        }
    }

    /// Runs a watcher's action on the worker, or queues it for its moment.
    pub(crate) fn dispatch(&self, id: &str) {
        let Ok(mut entry) = self.state().entry(id).cloned() else { return };
        let context = self.context(Caller::Watcher, self.expected_moment()).for_action(entry.request.action);
        if entry.request.dry_run {
            return self.run(id, Caller::Watcher, context.moment);
        } else if context.moment == Moment::Standstill {
            return self.run(id, Caller::Watcher, self.expected_moment());
        } else if context.moment == Moment::Aside || !entry.request.action.needs_main_thread() {
            return self.run(id, Caller::Watcher, Moment::Aside);
        }
        // One that may wait long is checked and sized now, which also fixes the list of what it may touch.
        let is_prompt = context.is_idle_kernel || context.moment == Moment::Interrupted;
        if !is_prompt && entry.action.state == ActionState::Waiting {
            let planned = self.with_engine(|engine, program| {
                engine.plan(program, &entry.request, entry.agreement.as_ref(), (context, false), &mut entry.action)
            });
            match planned {
                Ok((_, agreement)) => entry.agreement = Some(agreement),
                Err(problem) => return self.state().refuse(id, problem),
            }
        }
        if let Ok(waiting) = self.state().entry(id)
            && waiting.action.state == ActionState::Waiting
        {
            waiting.action = entry.action;
            waiting.agreement = entry.agreement;
            waiting.queued = true;
        }
        self.has_queued.store(true, SeqCst);
        self.program.wake();
    }

    /// Runs the actions that wait for such a moment. Only the main thread may call it.
    pub fn safe_point(&self, moment: Moment) {
        if IN_ENGINE.get() || (moment != Moment::Chosen && self.state().safe_points != SafePoints::Never) {
            return;
        } else if moment == Moment::Chosen {
            self.complete_oom_report();
            self.has_queued.store(false, SeqCst);
        }
        let fits = |entry: &&Entry| moment != Moment::Interrupted || !entry.needs_step_end();
        let next = || self.state().queued().find(fits).map(|entry| entry.action.id.clone());
        while let Some(id) = next() {
            self.run(&id, Caller::Watcher, moment);
        }
    }

    /// The worker's turn for the actions that wait. True if it is to look again soon.
    pub(crate) fn attend(&self, watches_optimizers: &mut bool) -> bool {
        let is_settling = self.settle();
        let is_interruptible = self.expected_moment() == Moment::Interrupted;
        let describe = |entry: &Entry| {
            let timeout = match (entry.needs_step_end(), entry.wants_main_thread) {
                (true, _) => STEP_TIMEOUT,
                (false, true) => FINALIZER_TIMEOUT,
                (false, false) => INTERRUPT_TIMEOUT,
            };
            (entry.action.id.clone(), entry.needs_step_end(), entry.opened.elapsed() < timeout)
        };
        let queued: Vec<_> = self.state().queued().filter(|_| is_interruptible).map(describe).collect();
        let is_wanted = queued.iter().any(|(_, needs_step_end, _)| *needs_step_end);
        if is_wanted != *watches_optimizers {
            *watches_optimizers = self.program.watch_optimizers(is_wanted) && is_wanted;
        }
        for (id, needs_step_end, may_wait) in &queued {
            match needs_step_end {
                true if *watches_optimizers && *may_wait => {}
                false if *may_wait => self.program.interrupt(),
                _ => self.run(id, Caller::Watcher, Moment::Blocked),
            }
        }
        is_settling || !queued.is_empty()
    }

    pub(crate) fn count(&self, engine: &mut Engine, program: &dyn Program) {
        engine.reader.recount(program);
        self.note_counts(engine);
    }

    pub(crate) fn note_counts(&self, engine: &Engine) {
        let mut state = self.state();
        state.idle.counted(engine.reader.activity());
        state.cached_bytes = engine.reader.cached_bytes();
    }

    /// Finishes the actions whose cancelled tasks have ended. True if some still wait.
    fn settle(&self) -> bool {
        let Some(oldest) = lock(&self.settling).first().map(|(_, settling)| settling.since) else { return false };
        let have_ended = self.program.have_tasks_ended();
        if !have_ended && oldest.elapsed() < TASK_TIMEOUT {
            return true;
        }
        let waiting = std::mem::take(&mut *lock(&self.settling));
        for (mut entry, settling) in waiting {
            entry.action.notes.extend((!have_ended).then(|| TASK_NOT_ENDED.into()));
            let _ = self.with_engine(|engine, program| {
                engine.settle(program, &entry.request, settling, &mut entry.action);
                Ok(())
            });
            self.state().finish(entry, Ok(()));
        }
        false
    }

    pub(crate) fn run(&self, id: &str, caller: Caller, moment: Moment) {
        let Some(mut entry) = self.state().start(id) else { return };
        let context = self.context(caller, moment);
        let is_real_run = !entry.request.dry_run;
        let may_wait = is_real_run && moment == Moment::Blocked && !entry.wants_main_thread && !entry.needs_step_end();
        let mut waits = false;
        let outcome = self.with_engine(|engine, program| {
            if is_real_run {
                self.count(engine, program);
                let mut state = self.state();
                state.idle.begin_action();
                state.rescue.is_moving_tensors = entry.request.action.moves_tensors();
            }
            let stands_still = entry.request.action.timing() == Timing::Standstill;
            let standstill = (stands_still && is_real_run)
                .then(|| engine.standstill(program, context.is_running_rank))
                .transpose()?;
            let (planned, agreement) = engine.plan(
                program,
                &entry.request,
                entry.agreement.as_ref(),
                (if stands_still { context.for_action(entry.request.action) } else { context }, is_real_run),
                &mut entry.action,
            )?;
            waits = may_wait && planned.wants_main_thread;
            entry.agreement = entry.request.dry_run.then_some(agreement);
            match entry.request.dry_run || waits {
                true => Ok(None),
                false => engine.execute(program, &entry.request, planned, (context, standstill), &mut entry.action),
            }
        });
        if is_real_run {
            let cached_bytes = self.engine.try_lock().map(|engine| engine.reader.cached_bytes());
            let mut state = self.state();
            state.idle.end_action();
            state.rescue.is_moving_tensors = false;
            cached_bytes.into_iter().for_each(|bytes| state.cached_bytes = bytes);
        }
        match outcome {
            _ if waits => self.state().wait_for_main_thread(id),
            Ok(Some(settling)) if caller == Caller::Watcher => {
                lock(&self.settling).push((entry, settling));
                let _ = self.submit(Job::Attend);
            }
            // A program that asked for it has to go on before its loop can.
            outcome => {
                entry.action.notes.extend(matches!(outcome, Ok(Some(_))).then(|| TASK_NOT_ENDED.into()));
                self.state().finish(entry, outcome.map(drop));
            }
        }
    }
}
