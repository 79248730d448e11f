//! The worker thread: it answers what needs the GIL or the driver, and runs actions or queues them.

use std::{
    sync::{
        atomic::Ordering::SeqCst,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use vramscope_protocol::{
    action::ActionState,
    problem::{Problem, Result},
    text::size,
    wire::{MAX_SNAPSHOT_BYTES, Reply, Request},
};

use crate::{
    Probe, Program, SafePoints,
    engine::{Engine, RunContext},
    job::{Answer, Job, encode},
    reader::Effort,
};

const SHELL_PERIOD: Duration = Duration::from_secs(1);
const AWAIT_LIBRARY_PERIOD: Duration = Duration::from_millis(50);

/// Who asks for a search or an action.
#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Program,
    Watcher,
}

impl Probe {
    pub(crate) fn work(&self, inbox: &Receiver<Job>, outbox: &Sender<Answer>) {
        self.state().idle.exclude_this_thread();
        let next = || loop {
            if !self.program.awaits_library() {
                return inbox.recv().ok();
            }
            match inbox.recv_timeout(AWAIT_LIBRARY_PERIOD) {
                Err(RecvTimeoutError::Timeout) => {
                    _ = self.with_engine(|engine, program| Ok(engine.reader.recount(program)))
                }
                job => return job.ok(),
            }
        };
        let mut looked = Instant::now();
        for job in std::iter::from_fn(next).take_while(|_| !self.is_stopping()) {
            // Each look takes the GIL from the program, so routine readings make do with one a second.
            let is_due = !matches!(job, Job::Answer(_, Request::Read { is_first: false, .. }))
                || looked.elapsed() >= SHELL_PERIOD;
            if is_due && self.state().safe_points != SafePoints::BetweenCells {
                looked = Instant::now();
                self.program.notice_shell();
            }
            match job {
                Job::Stop => return,
                Job::Tidy => self.program.notice_shell(),
                Job::Act(id) => {
                    let _ = self.catch_fault(|| {
                        self.dispatch(&id);
                        Ok(())
                    });
                }
                Job::Count => {
                    let _ = self.with_engine(|engine, program| {
                        self.count(engine, program);
                        Ok(())
                    });
                }
                Job::Answer(watcher, request) => {
                    _ = outbox.send((watcher, encode(self.catch_fault(|| self.answer(request)))))
                }
            }
        }
    }

    fn count(&self, engine: &mut Engine, program: &dyn Program) {
        engine.reader.recount(program);
        self.state().idle.counted(engine.reader.activity());
    }

    fn answer(&self, request: Request) -> Result<Reply> {
        let idle = self.context(Caller::Watcher, true).is_idle_kernel;
        let effort = if idle { Effort::Idle } else { Effort::Routine };
        match request {
            Request::Read { totals, is_first, leaks } => self.with_engine(|engine, program| {
                engine.reader.totals = totals;
                let mut readings = engine.reader.read(program, if is_first { Effort::Fresh } else { effort });
                engine.recent.follow(&engine.reader, &mut readings);
                let mut state = self.state();
                if let Some(meter) = &mut state.cell {
                    meter.sample(&engine.reader.gauges());
                }
                state.stacks = engine.reader.stacks();
                state.idle.counted(engine.reader.activity());
                if !leaks.is_empty() {
                    state.leaks = Some((Instant::now(), leaks));
                }
                Ok(Reply::Readings(readings))
            }),
            Request::Map => self.with_engine(|engine, program| {
                engine.reader.read(program, effort);
                Ok(Reply::Map(engine.reader.map()))
            }),
            Request::Snapshot => self.with_engine(|_, program| match program.snapshot()? {
                Some(pickled) if pickled.len() <= MAX_SNAPSHOT_BYTES => {
                    Ok(Reply::Snapshot(BASE64_STANDARD.encode(pickled)))
                }
                Some(_) => Err(Problem::refused(
                    "Its snapshot is too large to send. Call _dump_snapshot(FILE) in the program.",
                )),
                None => {
                    Err(Problem::refused("It has no GPU memory in PyTorch's own allocator. Use `vramscope record`."))
                }
            }),
            Request::Holders { device } => {
                let context = self.context(Caller::Watcher, self.has_safe_points());
                let found = self.with_engine(|engine, program| engine.holders(program, device, context))?;
                log::info!("a search took {:.3} s, and found {} in use", found.seconds, size(found.in_use_bytes));
                Ok(Reply::Holders(found))
            }
            Request::Stacks { enabled } => self.with_engine(|engine, program| {
                program.record_stacks(enabled)?;
                engine.reader.recount(program);
                let mut state = self.state();
                state.stacks = engine.reader.stacks();
                Ok(Reply::Status(state.status(u64::MAX)))
            }),
            _ => Err(Problem::invalid("The socket thread answers that.")),
        }
    }

    /// The circumstances now. `on_main_thread` says whether the main thread is, or will be, the one that acts.
    pub(crate) fn context(&self, caller: Caller, on_main_thread: bool) -> RunContext {
        let state = self.state();
        RunContext {
            on_main_thread,
            beside_cell: state.cell_running && !on_main_thread,
            is_idle_kernel: state.safe_points == SafePoints::BetweenCells && !state.cell_running,
            interrupts_main_thread: caller == Caller::Watcher && state.safe_points != SafePoints::BetweenCells,
        }
    }

    pub(crate) fn has_safe_points(&self) -> bool {
        self.state().safe_points != SafePoints::Never
    }

    /// Runs a watcher's action on the worker, or queues it for the main thread.
    pub(crate) fn dispatch(&self, id: &str) {
        let Ok(mut entry) = self.state().entry(id).cloned() else { return };
        if !self.state().must_queue(&entry.request) {
            return self.run(id, Caller::Watcher, entry.request.dry_run && self.has_safe_points());
        }
        // One that may wait long is checked and sized now, which also fixes the list of what it may touch.
        let context = self.context(Caller::Watcher, true);
        if !context.is_idle_kernel && entry.action.state == ActionState::Waiting {
            let planned = self.with_engine(|engine, program| {
                engine.plan(program, &entry.request, entry.agreement.as_ref(), context, &mut entry.action)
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

    pub(crate) fn run(&self, id: &str, caller: Caller, on_main_thread: bool) {
        let Some(mut entry) = self.state().start(id) else { return };
        let context = self.context(caller, on_main_thread);
        let is_real_run = !entry.request.dry_run;
        let outcome = self.with_engine(|engine, program| {
            if is_real_run {
                self.count(engine, program);
                self.state().idle.begin_action();
            }
            let (planned, agreement) =
                engine.plan(program, &entry.request, entry.agreement.as_ref(), context, &mut entry.action)?;
            entry.agreement = entry.request.dry_run.then_some(agreement);
            match entry.request.dry_run {
                true => Ok(()),
                false => engine.execute(program, &entry.request, planned, context, &mut entry.action),
            }
        });
        if is_real_run {
            self.state().idle.end_action();
        }
        self.state().finish(entry, outcome);
    }
}
