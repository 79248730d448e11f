//! Turns the calls and returns of the recorded thread into the entries of a step's log.

use std::{
    ffi::c_int,
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, SeqCst},
    },
    time::{Duration, Instant},
};

use pyo3::{prelude::*, types::PyWeakrefReference};
use vramscope_analysis::peaks::{
    bounds::{Bounds, Sign, Verdict},
    log::{Entry, Log, Role},
};
use vramscope_protocol::problem::{Problem, Result};

use super::{
    allocations::{self, MAX_ENTRIES, PROFILER_RUNS, WHEREABOUTS, entries, push},
    census::{self, Census},
    code::{Codes, Meaning},
    operators::{self, take_entries},
    profile,
    tensors::{Classes, Tensors},
};
use crate::{
    search::{
        frames::{variable, variables},
        raw::{self, Object},
    },
    thread_hooks::{CALL, Function, PROFILE, RETURN, this_thread},
};

/// A step that needs no other sign has ended once no model has been called for this long.
const IDLE_TIME: Duration = Duration::from_secs(1);

/// The thread that is recorded, or 0.
pub static THREAD: AtomicU64 = AtomicU64::new(0);

/// What `vramscope._steps.setup` gives.
#[derive(FromPyObject)]
pub struct Setup {
    classes: Classes,
    is_on_cpu: bool,
    foreign_folders: Vec<String>,
}

pub struct Recorder {
    /// The profile function that the recorded thread gets.
    on_event: Function,
    is_on_cpu: bool,
    /// `None` where the program says where its step ends.
    bounds: Option<Bounds>,
    codes: Codes,
    tensors: Tensors,
    census: Census,
    /// All that the program had when the recording was asked for.
    optimizers: Vec<Py<PyWeakrefReference>>,
    has_idle_optimizer: bool,
    has_checkpoints: bool,
    has_graph: bool,
    /// The calls of modules that are running, outermost first: whether the tensors of each are noted.
    is_noted: Vec<bool>,
    /// The running frames that mean something, outermost first. It is empty until a thread is recorded.
    frames: Vec<(Py<PyAny>, Meaning)>,
    /// Since when no model has been running.
    idle_since: Option<Instant>,
}

/// The tuple and the dictionary of a module's call. Transformers' `generate` names its input instead of the tuple.
fn arguments<'py>(frame: &Object<'py>, meaning: Meaning) -> Vec<Object<'py>> {
    if meaning == Meaning::Module {
        return [(1, "args"), (2, "kwargs")]
            .into_iter()
            .filter_map(|(slot, name)| variable(frame, slot, name))
            .collect();
    }
    let all = variables(frame).unwrap_or_default().into_iter();
    all.filter(|(name, _)| ["inputs", "args", "kwargs"].contains(&&**name)).map(|(_, value)| value).collect()
}

impl Recorder {
    /// `is_bounded` says that the program itself tells where its step ends.
    pub fn new(py: Python, setup: Setup, is_bounded: bool, on_event: Function) -> PyResult<Self> {
        let Setup { classes, is_on_cpu, foreign_folders } = setup;
        let optimizers = census::instances(classes.optimizer.bind(py))?;
        let mut codes = Codes::default();
        codes.foreign_folders = foreign_folders;
        Ok(Self {
            on_event,
            is_on_cpu,
            bounds: (!is_bounded).then(|| Bounds::new(!optimizers.is_empty())),
            codes,
            tensors: Tensors::new(classes),
            census: Census::default(),
            optimizers: optimizers.iter().filter_map(|it| Some(PyWeakrefReference::new(it).ok()?.unbind())).collect(),
            has_idle_optimizer: false,
            has_checkpoints: false,
            has_graph: false,
            is_noted: Vec::new(),
            frames: Vec::new(),
            idle_since: None,
        })
    }

    /// Whether the step has ended because the program has stopped calling models.
    pub fn has_ended_idle(&self) -> bool {
        self.idle_since.is_some_and(|since| since.elapsed() >= IDLE_TIME)
            && self.bounds.as_ref().is_some_and(Bounds::may_end_idle)
    }

    pub fn log(&mut self) -> Result<Log> {
        let is_full = entries().is_full();
        let (entries, operators) = take_entries();
        if is_full {
            return Err(Problem::refused(format!(
                "The step has over {MAX_ENTRIES} events. Record a shorter step with `vramscope.peak()`."
            )));
        }
        Ok(Log {
            is_on_cpu: self.is_on_cpu,
            has_checkpoints: self.has_checkpoints,
            entries,
            operators,
            forms: self.tensors.forms.clone(),
            modules: self.census.modules.clone(),
            functions: self.codes.functions.clone(),
            optimizers: self.census.optimizer_classes.clone(),
            has_idle_optimizer: self.has_idle_optimizer,
        })
    }

    pub fn finish(&mut self, py: Python) -> Result<Log> {
        self.has_idle_optimizer = self.census.has_idle(py, &self.optimizers);
        self.last_census(py).log()
    }

    fn last_census(&mut self, py: Python) -> &mut Self {
        if self.is_on_cpu {
            self.note_gradients(py);
        }
        self
    }

    fn note_gradients(&mut self, py: Python) {
        self.tensors.without_overrides(py, |tensors| self.census.note_gradients(py, tensors, self.is_on_cpu));
    }

    /// `frame` and those that it was called from, innermost first.
    fn stack<'py>(&mut self, frame: &Object<'py>) -> Vec<(Object<'py>, Meaning)> {
        let frames = std::iter::successors(Some(frame.clone()), |frame| {
            frame.getattr("f_back").ok().filter(|back| !back.is_none())
        });
        frames.map(|frame| (self.meaning(&frame), frame)).map(|(meaning, frame)| (frame, meaning)).collect()
    }

    fn meaning(&mut self, frame: &Object) -> Meaning {
        match self.codes.meaning(frame) {
            Meaning::Generate if self.module_of(frame).is_none() => Meaning::None,
            meaning => meaning,
        }
    }

    fn module_of<'py>(&self, frame: &Object<'py>) -> Option<Object<'py>> {
        variable(frame, 0, "self").filter(|own| raw::is_a(own, self.tensors.classes.module.bind(frame.py())))
    }

    /// Makes this the thread that is recorded. Of the frames that run already, only the user's matter.
    pub fn take_thread(&mut self, frame: &Object) -> Result<()> {
        allocations::start(self.is_on_cpu)?;
        operators::join_thread();
        THREAD.store(this_thread(), SeqCst);
        take_entries();
        if self.bounds.is_some() {
            profile::remove_everywhere(frame.py());
        }
        PROFILE.set_here(frame.py(), Some(self.on_event));
        profile::spare_here(frame.py(), true);
        let running =
            self.stack(frame).into_iter().rev().filter(|(_, it)| matches!(it, Meaning::Users(_) | Meaning::Update));
        self.frames = running.map(|(frame, meaning)| (frame.unbind(), meaning)).collect();
        self.publish();
        Ok(())
    }

    fn publish(&self) {
        let users = self.frames.iter().rev().find_map(|(frame, meaning)| match meaning {
            Meaning::Users(function) => Some((frame.as_ptr().cast(), *function)),
            _ => None,
        });
        let (frame, function) = users.unwrap_or((std::ptr::null_mut(), 0));
        WHEREABOUTS.frame.store(frame, Relaxed);
        WHEREABOUTS.function.store(function, Relaxed);
        WHEREABOUTS
            .is_distributed
            .store(self.frames.last().is_some_and(|(_, it)| *it == Meaning::Distributed), Relaxed);
    }

    fn is_within(&self, meanings: &[Meaning]) -> bool {
        self.frames.iter().any(|(_, meaning)| meanings.contains(meaning))
    }

    /// `Some` ends the recording.
    pub fn observe(&mut self, frame: &Object, what: c_int, result: Option<&Object>) -> Option<Result<Log>> {
        let meaning = self.meaning(frame);
        if meaning == Meaning::None {
            return None;
        }
        Python::attach(|_| match (THREAD.load(Relaxed), what) {
            (0, _) => self.wait(frame, meaning, what, result),
            (_, CALL) => self.enter(frame, meaning),
            _ => self.leave(frame, result),
        })
    }

    fn wait(&mut self, frame: &Object, meaning: Meaning, what: c_int, result: Option<&Object>) -> Option<Result<Log>> {
        let is_sign =
            matches!((meaning, what), (Meaning::Module | Meaning::Generate, CALL) | (Meaning::Update, RETURN));
        let outer = is_sign.then(|| self.stack(frame))?;
        let is_enclosing =
            |it: &Meaning| matches!(it, Meaning::Module | Meaning::Generate | Meaning::Backward) || *it == meaning;
        if outer.iter().skip(1).any(|(_, it)| is_enclosing(it)) {
            return None;
        }
        if what != RETURN && !census::has_weights(&self.module_of(frame)?) {
            return None;
        }
        match self.take_thread(frame) {
            Err(problem) => {
                profile::remove_everywhere(frame.py());
                Some(Err(problem))
            }
            Ok(()) if what == CALL => self.enter(frame, meaning),
            Ok(()) => self.leave(frame, result),
        }
    }

    /// The verdict on a sign, with the log if the step ends there.
    fn judge(&mut self, py: Python, sign: Sign) -> (Verdict, Option<Result<Log>>) {
        let verdict = self.bounds.as_mut().map_or(Verdict::GoOn, |bounds| bounds.observe(sign));
        if verdict == Verdict::Begin {
            self.census = Census::default();
            take_entries();
        }
        let log = (verdict == Verdict::End).then(|| self.finish(py));
        (verdict, log)
    }

    fn enter(&mut self, frame: &Object, meaning: Meaning) -> Option<Result<Log>> {
        let py = frame.py();
        match meaning {
            Meaning::Profiler => return Some(Err(Problem::refused(PROFILER_RUNS))),
            Meaning::Checkpoint => self.has_checkpoints = true,
            Meaning::Module | Meaning::Generate => {
                let module = self.module_of(frame)?;
                let is_outermost = !self.is_within(&[Meaning::Module, Meaning::Generate, Meaning::Backward]);
                if is_outermost
                    && self.bounds.is_some()
                    && census::has_weights(&module)
                    && let (_, Some(log)) = self.judge(py, Sign::Model(raw::address(&module)))
                {
                    return Some(log);
                }
                self.idle_since = None;
                self.enter_module(frame, &module, meaning, is_outermost)?;
            }
            Meaning::Backward => self.begin_backward(frame),
            Meaning::Update if !self.is_within(&[Meaning::Update]) => push(Entry::Optimizer(true)),
            _ => {}
        }
        self.frames.push((frame.clone().unbind(), meaning));
        self.publish();
        None
    }

    fn enter_module(&mut self, frame: &Object, module: &Object, meaning: Meaning, is_outermost: bool) -> Option<()> {
        let repeated = self.census.repeated(module).filter(|_| !self.has_graph && !is_outermost);
        match repeated {
            Some(place) => push(Entry::Enter(place)),
            None => self.tensors.without_overrides(frame.py(), |tensors| {
                push(Entry::Enter(self.census.place(module, tensors)?));
                let inputs = arguments(frame, meaning);
                if is_outermost && let Some(first) = inputs.first() {
                    tensors.note_list(first);
                }
                inputs.iter().for_each(|it| _ = tensors.note_all(it, Role::Input));
                Some(())
            })??,
        }
        self.is_noted.push(repeated.is_none());
        Some(())
    }

    fn begin_backward(&mut self, frame: &Object) {
        if !self.is_within(&[Meaning::Backward]) {
            self.idle_since = None;
            self.bounds.iter_mut().for_each(|bounds| bounds.has_backward = true);
            self.last_census(frame.py());
            if let Some(outputs) = variable(frame, 0, "tensors").or_else(|| variable(frame, 0, "outputs")) {
                let _ = census::note_saved(&outputs, &mut self.tensors);
            }
            WHEREABOUTS.line_at_backward.store(WHEREABOUTS.line(), Relaxed);
        }
        push(Entry::Backward(true));
    }

    /// `result` is `None` where it raises.
    fn leave(&mut self, frame: &Object, result: Option<&Object>) -> Option<Result<Log>> {
        let (py, at) = (frame.py(), self.frames.iter().rposition(|(known, _)| known.is(frame))?);
        // It is kept until nothing points at it any more.
        let (_kept, meaning) = self.frames.remove(at);
        self.publish();
        match meaning {
            Meaning::Module | Meaning::Generate => {
                let note =
                    |result| self.tensors.without_overrides(py, |tensors| tensors.note_all(result, Role::Output));
                let has_graph = self.is_noted.pop().filter(|it| *it).and(result).and_then(note) == Some(true);
                self.has_graph |= has_graph;
                self.bounds.iter_mut().for_each(|bounds| bounds.has_graph |= has_graph);
                push(Entry::Leave);
                self.idle_since =
                    (!self.is_within(&[Meaning::Module, Meaning::Generate, Meaning::Backward])).then(Instant::now);
            }
            Meaning::Backward => {
                push(Entry::Backward(false));
                if !self.is_within(&[Meaning::Backward]) {
                    self.note_gradients(py);
                    self.idle_since = Some(Instant::now());
                }
            }
            Meaning::Load => {
                result.and_then(|_| census::loader_batch(frame)).into_iter().for_each(|it| push(Entry::Loaded(it)))
            }
            Meaning::ZeroGradients => _ = self.last_census(py),
            Meaning::Update if !self.is_within(&[Meaning::Update]) => return self.end_update(frame, result.is_some()),
            _ => {}
        }
        None
    }

    fn end_update(&mut self, frame: &Object, has_succeeded: bool) -> Option<Result<Log>> {
        // Where variables are found by their slots, the first may be `args`.
        let (py, first) = (frame.py(), variable(frame, 0, "self")?);
        let optimizer = if first.is_instance_of::<pyo3::types::PyTuple>() { raw::items(&first).next()? } else { first };
        let note = |this: &mut Self| {
            this.tensors.without_overrides(py, |tensors| this.census.note_optimizer(&optimizer, tensors))
        };
        note(self);
        push(Entry::Optimizer(false));
        let (verdict, log) = has_succeeded.then(|| self.judge(py, Sign::UpdateEnded(raw::address(&optimizer))))?;
        if verdict == Verdict::Begin && self.is_on_cpu {
            note(self);
        }
        log
    }
}
