//! Reads the calling thread's Python frames without the GIL, which may not be taken inside the driver.
//!
//! A thread's own frames and their code cannot change while it is in a native call. Their layout differs with each
//! version, so it is learnt at the start, by looking in memory for what Python says of two known frames.

use std::{
    ffi::c_int,
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use pyo3::{ffi, prelude::*};
use vramscope_analysis::ledger::lines::is_installed;
use vramscope_gpu::ScriptFrame;
use vramscope_probe::read_words;
use vramscope_system::wait_until;

/// How many words of a thread's state, a frame and a code object are searched.
const STATE_WORDS: usize = 24;
const FRAME_WORDS: usize = 14;
const CODE_WORDS: usize = 20;
/// From 3.14 on, the low bits of a frame's reference to its code are flags.
const FLAGS: u64 = 3;

const MAX_WALKED: usize = 400;
const MAX_KEPT: usize = 48;
/// So many of the innermost files are kept whoever wrote them, as they tell which library is calling.
const INNERMOST: usize = 4;
const EXIT_TIMEOUT: Duration = Duration::from_millis(100);

type LineOf = unsafe extern "C" fn(*mut ffi::PyObject, c_int) -> c_int;

/// Where a frame keeps its place in the code.
#[derive(Clone, Copy)]
enum Position {
    /// A word that points into the code object, whose instructions start so far in.
    Pointer { word: usize, start: u64 },
    /// A word whose lower half counts instructions, in 3.10.
    Count { word: usize },
}

/// Each place is counted in words.
struct Layout {
    /// From the thread's state to its frame, through a second structure in 3.11 and 3.12.
    to_frame: Vec<usize>,
    code: usize,
    caller: usize,
    position: Position,
    file: usize,
    name: usize,
    code_type: u64,
    line_of: LineOf,
}

static LAYOUT: OnceLock<Layout> = OnceLock::new();
static IS_ENDING: AtomicBool = AtomicBool::new(false);
static READERS: AtomicUsize = AtomicUsize::new(0);

impl Position {
    fn offset(self, word_at: impl Fn(usize) -> u64, code: u64) -> i64 {
        match self {
            Self::Pointer { word, start } => word_at(word).wrapping_sub(code + start) as i64,
            Self::Count { word } => 2 * i64::from(word_at(word) as i32),
        }
    }
}

fn address(object: &Bound<PyAny>) -> u64 {
    object.as_ptr() as u64
}

/// `frame` must be the one that is running, and have a caller. False if this interpreter's layout was not found.
pub fn learn(frame: &Bound<PyAny>) -> PyResult<bool> {
    // SAFETY: the symbol has this signature. Looking it up takes the loader's lock, so the GIL is released.
    let line_of = frame.py().detach(|| unsafe {
        std::mem::transmute::<*mut libc::c_void, Option<LineOf>>(libc::dlsym(
            libc::RTLD_DEFAULT,
            c"PyCode_Addr2Line".as_ptr(),
        ))
    });
    let (caller, code) = (frame.getattr("f_back")?, frame.getattr("f_code")?);
    let known =
        |frame: &Bound<PyAny>| PyResult::Ok((address(&frame.getattr("f_code")?), frame.getattr("f_lasti")?.extract()?));
    let known: [(u64, i64); 2] = [known(frame)?, known(&caller)?];
    let start = code.get_type().getattr("__basicsize__")?.extract()?;
    let [file, name] = [address(&code.getattr("co_filename")?), address(&code.getattr("co_name")?)];

    let in_frame = |at: u64| {
        let inner: [u64; FRAME_WORDS] = read_words(at)?;
        let code = inner.iter().position(|word| word & !FLAGS == known[0].0)?;
        let outer_at = |place: usize| Some((place, read_words::<FRAME_WORDS>(inner[place])?));
        let (caller, outer) =
            (0..FRAME_WORDS).filter_map(outer_at).find(|(_, outer)| outer[code] & !FLAGS == known[1].0)?;
        let fits = |position: &Position| {
            [inner, outer]
                .iter()
                .zip(known)
                .all(|(words, (code, offset))| position.offset(|at| words[at], code) == offset)
        };
        let pointers = (0..FRAME_WORDS).map(|word| Position::Pointer { word, start });
        Some((code, caller, pointers.chain((0..FRAME_WORDS).map(|word| Position::Count { word })).find(fits)?))
    };
    let find = || {
        // SAFETY: the GIL is held.
        let state: [u64; STATE_WORDS] = read_words(unsafe { ffi::PyThreadState_Get() } as u64)?;
        let direct = state.iter().enumerate().map(|(at, word)| (vec![at], *word));
        let indirect = state.iter().enumerate().flat_map(|(at, word)| {
            read_words::<2>(*word).into_iter().flatten().enumerate().map(move |(next, word)| (vec![at, next], word))
        });
        let (to_frame, (code_at, caller, position)) =
            direct.chain(indirect).find_map(|(path, at)| Some((path, in_frame(at)?)))?;
        let fields: [u64; CODE_WORDS] = read_words(address(&code))?;
        let [file, name] = [file, name].map(|wanted| fields.iter().position(|word| *word == wanted));
        let code_type = code.get_type_ptr() as u64;
        Some(Layout {
            to_frame,
            code: code_at,
            caller,
            position,
            file: file?,
            name: name?,
            code_type,
            line_of: line_of?,
        })
    };
    Ok(find().map(|layout| LAYOUT.set(layout)).is_some())
}

/// An interpreter that ends frees the frames of threads that are still running.
pub fn stop() {
    IS_ENDING.store(true, SeqCst);
    wait_until(EXIT_TIMEOUT, Duration::from_micros(50), || READERS.load(SeqCst) == 0);
}

/// The frames that may be the user's, and those of modules that are being imported. The innermost comes first.
pub fn read() -> Vec<ScriptFrame> {
    READERS.fetch_add(1, SeqCst);
    // SAFETY: the layout has held for this interpreter, which has not begun to end.
    let frames = LAYOUT.get().filter(|_| !IS_ENDING.load(SeqCst)).map(|layout| unsafe { layout.walk() });
    READERS.fetch_sub(1, SeqCst);
    frames.unwrap_or_default()
}

impl Layout {
    unsafe fn walk(&self) -> Vec<ScriptFrame> {
        // SAFETY: each address is this thread's state, one of its frames, or an object that such a frame keeps alive.
        // The functions that are called only read.
        unsafe {
            let word = |at: u64, place: usize| (at as *const u64).add(place).read();
            let characters = |text: u64| {
                let each =
                    (0..ffi::PyUnicode_GetLength(text as _)).map(move |at| ffi::PyUnicode_ReadChar(text as _, at));
                each.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER))
            };
            let state = ffi::PyGILState_GetThisThreadState() as u64;
            let first = self.to_frame.iter().fold(state, |at, place| if at == 0 { 0 } else { word(at, *place) });
            let frames = std::iter::successors(Some(first), |at| (*at != 0).then(|| word(*at, self.caller)));
            let (mut kept, mut is_importing) = (Vec::<ScriptFrame>::new(), false);
            for frame in frames.take_while(|at| *at != 0).take(MAX_WALKED) {
                let code = word(frame, self.code) & !FLAGS;
                if code == 0 || ffi::Py_TYPE(code as _) as u64 != self.code_type {
                    continue;
                }
                let file: String = characters(word(code, self.file)).collect();
                // The interpreter's own entry frames have code too, in 3.12.
                if file == "<shim>" {
                    continue;
                }
                let is_module = characters(word(code, self.name)).eq("<module>".chars());
                let is_importing = std::mem::replace(&mut is_importing, file.starts_with("<frozen importlib"));
                let is_new = kept.last().is_none_or(|last| last.file != file);
                if is_module || (is_new && (kept.len() < INNERMOST || !is_installed(&file))) {
                    let offset = self.position.offset(|place| word(frame, place), code);
                    let line = (self.line_of)(code as _, offset as c_int).max(0) as u32;
                    kept.push(ScriptFrame { file, line, is_module, is_importing });
                }
                if kept.len() == MAX_KEPT {
                    break;
                }
            }
            kept
        }
    }
}
