//! Finds the Python package that was installed with this binary. Other processes load the probe from it by path.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;
pub use vramscope_gpu::INJECTION_VARIABLE;

/// Where pip puts a package, seen from where it puts scripts: in an environment, for a user, on Debian, with --target.
const LAYOUTS: [&str; 2] = ["lib*/python3*/*-packages/vramscope", "vramscope"];

pub fn folder() -> Result<String> {
    let binary = std::env::current_exe()?;
    let prefix = binary.ancestors().nth(2).and_then(|prefix| prefix.to_str()).unwrap_or("/");
    let patterns = LAYOUTS.map(|layout| format!("{}/{layout}/_native*.so", glob::Pattern::escape(prefix)));
    let found = patterns.iter().flat_map(|pattern| glob::glob(pattern)).flatten().flatten();
    // The binary is that of the latest installation, if there are several Pythons.
    let latest: Option<PathBuf> = found.max_by_key(|path| path.metadata().and_then(|file| file.modified()).ok());
    let folder = latest.and_then(|path| Some(path.parent()?.canonicalize().ok()?.to_str()?.to_owned()));
    folder.with_context(|| format!("The probe's Python package is not under {prefix}. Install the wheel with pip, and run the `vramscope` that it installs."))
}

/// A Python expression that loads the probe from `folder`, and binds no name.
pub fn load(folder: &str) -> String {
    // JSON's strings are Python's too.
    format!("__import__('runpy').run_path({})['boot']({})", json!(format!("{folder}/_boot.py")), json!(folder))
}

/// The same with no change to `sys.modules`, or the expression `otherwise` where the folder cannot be read. An exception
/// in a kernel would replace the user's last traceback.
pub fn loader(folder: &str, otherwise: &str) -> String {
    let (file, folder) = (json!(format!("{folder}/_boot.py")), json!(folder));
    let code = format!("compile(__import__('pathlib').Path({file}).read_bytes(), {file}, 'exec')");
    let load = format!("(lambda scope: exec({code}, scope) or scope['boot_late']({folder}))({{}})");
    format!("{load} if __import__('os').access({file}, 4) else {otherwise}")
}
