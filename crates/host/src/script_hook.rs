//! The `.pth` file by which every program of a Python environment gets a probe once it imports a GPU library.
//!
//! Python runs it at each start. So it is one short line that imports nothing, and does nothing if the package has gone.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use crate::package;

const FILE: &str = "vramscope-scripts.pth";
const HEAD: &str = "# Loads vramscope's probe when a GPU library is imported. `vramscope uninstall` removes this file.";
/// `importlib.util.find_spec` asks the same finders, and imports nothing.
const HOOK: &str = r#"class VramscopeHook:
 names = "torch cupy numba.cuda pycuda jax tensorflow rmm cuda tensorrt warp".split()
 def find_spec(self, name, *_, **__):
  if name in self.names and sys._getframe(2).f_code.co_name != "find_spec": exec(LOAD, {"hook": self, "folder": FOLDER})
sys.meta_path.insert(0, VramscopeHook())"#;
/// It is compiled only when it is needed.
const LOAD: &str = r#"import os
hook.names, folder = (), os.fsdecode(folder)
if os.access(folder + "/_boot.py", os.R_OK):
 with open(folder + "/_boot.py", "rb") as source: exec(compile(source.read(), source.name, "exec"))
 boot_late(folder, True)"#;

/// The folder of packages that has vramscope or, if that is no environment's, the one of the active environment.
fn site_packages(package: &str) -> Option<PathBuf> {
    let own = Path::new(package).parent().filter(|folder| folder.to_string_lossy().ends_with("-packages"));
    own.map(Path::to_owned).or_else(|| {
        let prefix = env::var("VIRTUAL_ENV").or_else(|_| env::var("CONDA_PREFIX")).ok()?;
        glob::glob(&format!("{}/lib/python3*/site-packages", glob::Pattern::escape(&prefix))).ok()?.flatten().last()
    })
}

fn is_ours(file: &Path) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.starts_with(HEAD))
}

/// Returns the file that it wrote.
pub fn install() -> Result<PathBuf> {
    let package = package::folder()?;
    let folder = site_packages(&package).context(
        "vramscope is not installed in a Python environment. Activate an environment, or install vramscope in one",
    )?;
    let file = folder.join(FILE);
    if file.exists() && !is_ours(&file) {
        bail!("{} was not written by vramscope. Rename that file, and install again.", file.display());
    }
    // As bytes, since Python reads the file in the locale's encoding.
    let [hook, load, path] = [HOOK, LOAD, &package].map(|text| text.as_bytes().escape_ascii());
    // In a virtual environment, Python reads each such file twice.
    let line = format!(
        "import sys; 'VramscopeHook' in repr(sys.meta_path) or exec(b'{hook}', dict(sys=sys, LOAD=b'{load}', FOLDER=b'{path}'))"
    );
    // A Python that starts meanwhile must not read half of it.
    let unfinished = file.with_extension("part");
    fs::write(&unfinished, format!("{HEAD}\n{line}\n"))
        .and_then(|()| fs::rename(&unfinished, &file))
        .with_context(|| format!("Cannot write {}. Run this as the environment's owner", file.display()))?;
    Ok(file)
}

/// Returns the file, if there was one.
pub fn uninstall() -> Result<Option<PathBuf>> {
    let file = package::folder().ok().and_then(|package| site_packages(&package)).map(|folder| folder.join(FILE));
    let Some(file) = file.filter(|file| is_ours(file)) else { return Ok(None) };
    fs::remove_file(&file).with_context(|| format!("Cannot remove {}. Remove it by hand", file.display()))?;
    Ok(Some(file))
}
