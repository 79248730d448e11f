//! The worker thread: it answers what needs the interpreter or the driver, and runs actions or queues them.

use std::{
    sync::{
        atomic::Ordering::SeqCst,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    time::{Duration, Instant},
};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use vramscope_model::{
    action::ActionState,
    problem::{Problem, Result},
    wire::{MAX_SNAPSHOT_BYTES, Reply, Request},
};

use super::{
    Probe, Program, SafePoints,
    engine::{Engine, Setting},
    reader::Effort,
    socket,
};

const SHELL_PERIOD: Duration = Duration::from_secs(1);
const EXPECTANT_PERIOD: Duration = Duration::from_millis(50);

pub enum Job {
    Answer(u64, Request),
    Act(String),
    Count,
    /// Only enters the program, which lets go of what expired plans remembered of it.
    Tidy,
    Stop,
}

/// Who asks for a search or an action.
#[derive(Clone, Copy, PartialEq)]
pub enum Caller {
    Program,
    Watcher,
}

impl Probe {
    pub(super) fn work(&self, inbox: &Receiver<Job>, outbox: &Sender<socket::Answer>) {
        self.board().rest.leave_this_thread_out();
        let next = || loop {
            if !self.program.is_expectant() {
                return inbox.recv().ok();
            }
            match inbox.recv_timeout(EXPECTANT_PERIOD) {
                Err(RecvTimeoutError::Timeout) => {
                    _ = self.with_engine(|engine, program| Ok(engine.reader.recount(program)))
                }
                job => return job.ok(),
            }
        };
        let mut looked = Instant::now();
        for job in std::iter::from_fn(next).take_while(|_| !self.is_stopping()) {
            // Each look takes the interpreter from the program, so routine readings make do with one a second.
            let is_due = !matches!(job, Job::Answer(_, Request::Read { is_first: false, .. }))
                || looked.elapsed() >= SHELL_PERIOD;
            if is_due && self.board().safe_points != SafePoints::BetweenCells {
                looked = Instant::now();
                self.program.notice_shell();
            }
            match job {
                Job::Stop => return,
                Job::Tidy => self.program.notice_shell(),
                Job::Act(id) => self.dispatch(&id),
                Job::Count => {
                    let _ = self.with_engine(|engine, program| {
                        self.count(engine, program);
                        Ok(())
                    });
                }
                Job::Answer(watcher, request) => _ = outbox.send((watcher, socket::encode(self.answer(request)))),
            }
        }
    }

    fn count(&self, engine: &mut Engine, program: &dyn Program) {
        engine.reader.recount(program);
        self.board().rest.counted(engine.reader.activity());
    }

    fn answer(&self, request: Request) -> Result<Reply> {
        let idle = self.setting(Caller::Watcher, true).is_idle_kernel;
        let effort = if idle { Effort::Idle } else { Effort::Routine };
        match request {
            Request::Read { totals, is_first, leaks } => self.with_engine(|engine, program| {
                engine.reader.totals = totals;
                let mut readings = engine.reader.read(program, if is_first { Effort::Fresh } else { effort });
                engine.course.follow(&engine.reader, &mut readings);
                let mut board = self.board();
                board.cell.iter_mut().for_each(|meter| meter.sample(&engine.reader.gauges()));
                board.stacks = engine.reader.stacks();
                board.rest.counted(engine.reader.activity());
                if !leaks.is_empty() {
                    board.leaks = Some((Instant::now(), leaks));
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
                let setting = self.setting(Caller::Watcher, self.has_safe_points());
                self.with_engine(|engine, program| engine.holders(program, device, setting)).map(Reply::Holders)
            }
            Request::Stacks { enabled } => self.with_engine(|engine, program| {
                program.record_stacks(enabled)?;
                engine.reader.recount(program);
                let mut board = self.board();
                board.stacks = engine.reader.stacks();
                Ok(Reply::Status(board.status(u64::MAX)))
            }),
            _ => Err(Problem::invalid("The socket thread answers that.")),
        }
    }

    /// The circumstances now. `on_main_thread` says whether the main thread is, or will be, the one that acts.
    pub(super) fn setting(&self, caller: Caller, on_main_thread: bool) -> Setting {
        let board = self.board();
        Setting {
            on_main_thread,
            beside_cell: board.cell_running && !on_main_thread,
            is_idle_kernel: board.safe_points == SafePoints::BetweenCells && !board.cell_running,
            interrupts_main_thread: caller == Caller::Watcher && board.safe_points != SafePoints::BetweenCells,
        }
    }

    pub(super) fn has_safe_points(&self) -> bool {
        self.board().safe_points != SafePoints::Never
    }

    /// Runs a watcher's action on the worker, or queues it for the main thread.
    fn dispatch(&self, id: &str) {
        let Ok(mut entry) = self.board().entry(id).cloned() else { return };
        if !self.board().must_queue(&entry.request) {
            return self.run(id, Caller::Watcher, entry.request.dry_run && self.has_safe_points());
        }
        // One that may wait long is checked and sized now, which also fixes the list of what it may touch.
        let setting = self.setting(Caller::Watcher, true);
        if !setting.is_idle_kernel && entry.action.state == ActionState::Waiting {
            let planned = self.with_engine(|engine, program| {
                engine.plan(program, &entry.request, entry.agreement.as_ref(), setting, &mut entry.action)
            });
            match planned {
                Ok((_, agreement)) => entry.agreement = Some(agreement),
                Err(problem) => return self.board().refuse(id, problem),
            }
        }
        if let Ok(waiting) = self.board().entry(id)
            && waiting.action.state == ActionState::Waiting
        {
            (waiting.action, waiting.agreement, waiting.queued) = (entry.action, entry.agreement, true);
        }
        self.has_queued.store(true, SeqCst);
        self.program.wake();
    }

    pub(super) fn run(&self, id: &str, caller: Caller, on_main_thread: bool) {
        let Some(mut entry) = self.board().start(id) else { return };
        let (setting, is_deed) = (self.setting(caller, on_main_thread), !entry.request.dry_run);
        let outcome = self.with_engine(|engine, program| {
            if is_deed {
                self.count(engine, program);
                self.board().rest.begin_action();
            }
            let (planned, agreement) =
                engine.plan(program, &entry.request, entry.agreement.as_ref(), setting, &mut entry.action)?;
            entry.agreement = entry.request.dry_run.then_some(agreement);
            match entry.request.dry_run {
                true => Ok(()),
                false => engine.execute(program, &entry.request, planned, setting, &mut entry.action),
            }
        });
        is_deed.then(|| self.board().rest.end_action());
        self.board().finish(entry, outcome);
    }
}
