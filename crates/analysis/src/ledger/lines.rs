//! The user's own line of code in an allocation's stack, and memory by that line.

use rustc_hash::FxHashMap;
use vramscope_protocol::{
    lines::Line,
    map::{BlockState, Segment},
    text::clip,
};

const MAX_NAME: usize = 100;
const INSTALLED: [&str; 7] = [
    "site-packages/",
    "dist-packages/",
    "lib/python3",
    "<frozen ",
    "<eval_with_key",
    "torchinductor_",
    "site-packages\\",
];
/// How shared libraries' names start, and where their sources and headers are.
const NATIVE_LIBRARIES: [&str; 6] = ["libtorch", "libc10", "libftorch", "libc.so", "libstdc++", "libpthread"];
const NATIVE_SOURCES: [&str; 5] = ["/aten/src/", "/ATen/", "/c10/", "/torch/csrc/", "/include/c++/"];
const FTORCH_MODULES: [&str; 5] = ["ftorch", "ftorch_loss", "ftorch_tensor", "ftorch_model", "ftorch_optim"];
const NATIVE_NAMES: [&str; 17] = [
    "torch_",
    "cuda",
    "libcudart_static",
    "at::",
    "c10::",
    "torch::",
    "std::",
    "void ",
    "(",
    "_",
    "??",
    "Py",
    "pybind11",
    "start_thread",
    "clone",
    "execute_native",
    "decltype",
];

/// Whether the file is Python code that the user has installed, and not written.
pub fn is_installed(file: &str) -> bool {
    INSTALLED.iter().chain(&["/torch/"]).any(|place| file.contains(place))
}

pub fn is_native_library(file: &str) -> bool {
    let name = file.rsplit('/').next().unwrap_or_default();
    name.contains(".so") && NATIVE_LIBRARIES.iter().any(|start| name.starts_with(start))
}

#[derive(Clone, Hash)]
pub struct Frame<S> {
    pub file: S,
    pub line: u64,
    pub function: S,
}

impl<S: AsRef<str>> Frame<S> {
    pub fn is_python(&self) -> bool {
        let file = self.file.as_ref();
        file.ends_with(".py") || file.starts_with('<') && file != "<invalid>" || file.starts_with("In [")
    }

    fn is_in(&self, places: &[&str]) -> bool {
        places.iter().any(|place| self.file.as_ref().contains(place))
    }

    pub fn is_installed(&self) -> bool {
        is_installed(self.file.as_ref())
    }

    fn is_native_library(&self) -> bool {
        let (file, function) = (self.file.as_ref(), self.function.as_ref());
        let name = file.rsplit('/').next().unwrap_or_default().to_lowercase();
        // FTorch is often built with the program, so it is told by its sources and its modules.
        let is_ftorch = name == "ctorch.cpp"
            || name.strip_suffix(".f90").is_some_and(|stem| FTORCH_MODULES.contains(&stem))
            || FTORCH_MODULES.iter().any(|module| function.starts_with(&format!("__{module}_MOD_")));
        self.is_in(&NATIVE_SOURCES) || is_ftorch || is_native_library(file)
    }

    /// `train.py:11 in step`. Without debugging information, a binary's "line" is only an offset.
    pub(crate) fn label(&self) -> String {
        let (file, function) = (self.file.as_ref(), self.function.as_ref());
        let short = &file[file.rmatch_indices(['/', '\\']).nth(1).map_or(0, |(at, _)| at + 1)..];
        // Compilers number a nested or a specialised function, as in `step.0`.
        let bare = function.split('(').next().unwrap_or(function);
        let bare = if self.is_python() { bare } else { bare.split('.').next().unwrap_or(bare) };
        let name = clip(bare.rsplit("_MOD_").next().unwrap_or(bare), MAX_NAME);
        let is_source = file.rsplit_once('.').is_some_and(|(_, ending)| {
            ["c", "cc", "cpp", "cxx", "cu", "h", "hpp", "f", "f90", "f03", "f08"].contains(&&*ending.to_lowercase())
        });
        match (self.is_python() || is_source, function) {
            (true, "<module>" | "") => format!("{}:{}", clip(short, MAX_NAME), self.line),
            (true, _) => format!("{}:{} in {name}", clip(short, MAX_NAME), self.line),
            (false, _) => format!("{name}() in {}", clip(short.rsplit('/').next().unwrap_or(short), MAX_NAME)),
        }
    }
}

/// The innermost frame that is the user's. Where the user's code is installed too, it is the innermost outside PyTorch.
pub fn own_line<S: AsRef<str>>(innermost_first: impl IntoIterator<Item = Frame<S>>) -> Option<String> {
    let mut installed = None;
    let mut outermost = None;
    let mut native = None;
    let mut is_foreign = false;
    for frame in innermost_first {
        let function = frame.function.as_ref();
        if frame.is_python() {
            if !frame.is_installed() {
                return Some(frame.label());
            }
            // PyTorch may run from a checkout, but the user's own folder may be called `torch` too.
            outermost = Some(&frame).filter(|frame| !frame.is_in(&INSTALLED)).map(Frame::label).or(outermost);
            is_foreign = true;
            if installed.is_none() && frame.is_in(&["-packages"]) && !frame.is_in(&["/torch/", "\\torch\\"]) {
                installed = Some(frame.label());
            }
        } else if function.contains("torch::autograd::Engine") {
            // A backward pass, which no line of the user's is on the stack of.
            is_foreign = true;
        } else if native.is_none() && !frame.is_native_library() && !function.is_empty() {
            // gfortran names a module's procedures `__module_MOD_name`.
            let is_own = function.contains("_MOD_")
                || function == "MAIN__"
                || !NATIVE_NAMES.iter().any(|name| function.starts_with(name));
            native = is_own.then(|| frame.label());
        }
    }
    installed.or(outermost).or(native.filter(|_| !is_foreign))
}

/// Adds blocks up, each given as its line and its bytes. Largest first.
pub fn tally<'a>(blocks: impl Iterator<Item = (Option<&'a str>, u64)>) -> Vec<Line> {
    let mut sums: FxHashMap<Option<&str>, (u64, usize)> = FxHashMap::default();
    for (line, bytes) in blocks {
        let sum = sums.entry(line).or_default();
        *sum = (sum.0.saturating_add(bytes), sum.1 + 1);
    }
    let line = |(line, (size_bytes, block_count)): (Option<&str>, _)| Line {
        line: line.map(Into::into),
        size_bytes,
        block_count,
        source: None,
    };
    let mut lines: Vec<_> = sums.into_iter().map(line).collect();
    lines.sort_by(|a, b| (b.size_bytes, &a.line).cmp(&(a.size_bytes, &b.line)));
    lines
}

/// Memory in use by line. It is empty where no block has one.
pub fn by_line<'a>(segments: impl Iterator<Item = &'a Segment> + Clone) -> Vec<Line> {
    let live = |segment: &'a Segment| {
        let blocks = segment.blocks.iter().filter(|block| block.state == BlockState::InUse);
        blocks.map(move |block| (segment.line_of(block), block.size_bytes))
    };
    if segments.clone().all(|segment| segment.lines.is_empty()) { Vec::new() } else { tally(segments.flat_map(live)) }
}

/// Each line's bytes after, less its bytes before. The largest growth comes first.
pub fn growth(before: &[Line], after: &[Line]) -> Vec<(Option<String>, i64)> {
    let mut changes: FxHashMap<&Option<String>, i64> = FxHashMap::default();
    for (sign, line) in before.iter().map(|line| (-1, line)).chain(after.iter().map(|line| (1, line))) {
        let change = changes.entry(&line.line).or_default();
        *change = change.saturating_add(sign * line.size_bytes.min(i64::MAX as u64) as i64);
    }
    let mut changes: Vec<_> = changes.into_iter().map(|(line, change)| (line.clone(), change)).collect();
    changes.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
    changes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn own(frames: &[(&str, &str)]) -> Option<String> {
        own_line(frames.iter().map(|&(file, function)| Frame { file, line: 7, function }))
    }

    #[test]
    fn libraries_and_their_native_frames_fold_away() {
        let torch = ("/env/lib/python3.12/site-packages/torch/nn/modules/linear.py", "forward");
        let package = ("/env/lib/python3.12/site-packages/vllm/worker/runner.py", "load");
        let unwind = ("??", "torch::unwind::unwind()");
        assert_eq!(
            own(&[unwind, torch, package, ("/home/a/jobs/train.py", "step")]).unwrap(),
            "jobs/train.py:7 in step"
        );
        assert_eq!(own(&[torch, ("/home/a/torch/fit.py", "<module>")]).unwrap(), "torch/fit.py:7");
        assert_eq!(own(&[torch, ("In [3]", "<module>")]).unwrap(), "In [3]:7");
        assert_eq!(
            own(&[unwind, torch, package, ("<frozen runpy>", "_run_code")]).unwrap(),
            "worker/runner.py:7 in load"
        );
        assert_eq!(own(&[unwind, ("", "cfunction_call"), torch]), None);
        assert_eq!(own(&[unwind, ("", "helper"), ("??", "torch::autograd::Engine::thread_main()")]), None);
    }

    #[test]
    fn a_native_program_goes_by_its_function() {
        let inner =
            [("/opt/lib/libtorch_cpu.so", "wrapper_CUDA_empty()"), ("/opt/solver", "at::ones(c10::ArrayRef<long>)")];
        let caller = |frame| own(&[inner[0], inner[1], frame, ("/opt/solver", "main")]).unwrap();
        assert_eq!(caller(("/opt/solver", "tensor_from_array()")), "tensor_from_array() in solver");
        assert_eq!(caller(("/libtorch/libtorch-leak", "run()")), "run() in libtorch-leak");
        assert_eq!(caller(("src/net.F90", "__net_MOD_infer")), "src/net.F90:7 in infer");
    }
}
