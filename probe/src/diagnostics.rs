//! The probe's log file, and its record of where it panicked. A panic prints nothing on the program's output.

use std::{
    env,
    fs::{File, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Mutex, PoisonError},
};

use vramscope_protocol::text::printable;

const VARIABLE: &str = "VRAMSCOPE_LOG";

/// It is shared between threads, since a panic on a helper thread is caught on the one that waited for it.
static LAST_PANIC_PLACE: Mutex<Option<String>> = Mutex::new(None);

/// The file is opened for each line. The program could close a descriptor that was kept, and reuse its number. For the
/// same reason there is no lock, which a fork could leave held.
struct FileLog(PathBuf);

fn open(path: &Path) -> io::Result<File> {
    // Otherwise a pipe with no reader would block the probe.
    OpenOptions::new().append(true).create(true).mode(0o600).custom_flags(libc::O_NONBLOCK).open(path)
}

impl log::Log for FileLog {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let time = humantime::format_rfc3339_millis(std::time::SystemTime::now());
        let text = printable(&record.args().to_string());
        // One write, so that the lines of a job's many processes stay whole.
        let line = format!("{time} {} {} {text}\n", std::process::id(), record.level());
        let _ = open(&self.0).and_then(|mut file| file.write_all(line.as_bytes()));
    }

    fn flush(&self) {}
}

/// Call it once, when the library is loaded. The hook is this library's alone, and other Rust code keeps its own.
pub fn init_diagnostics() {
    std::panic::set_hook(Box::new(|panic| {
        *LAST_PANIC_PLACE.lock().unwrap_or_else(PoisonError::into_inner) = panic.location().map(ToString::to_string);
    }));
    // The program may change its working directory later.
    let Some(Ok(path)) = env::var_os(VARIABLE).map(std::path::absolute) else { return };
    if let Err(error) = open(&path) {
        let _ = writeln!(
            io::stderr(),
            "vramscope: {VARIABLE} is {}, which cannot be written: {error}. Choose another file.",
            path.display()
        );
    } else if log::set_logger(Box::leak(Box::new(FileLog(path)))).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

/// What a panic said, and where.
pub fn describe_panic(panic: &(dyn std::any::Any + Send)) -> String {
    let said = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(panic.downcast_ref::<&str>().copied())
        .unwrap_or("a panic");
    match LAST_PANIC_PLACE.lock().unwrap_or_else(PoisonError::into_inner).take() {
        Some(place) => format!("{said}, at {place}"),
        None => said.into(),
    }
}
