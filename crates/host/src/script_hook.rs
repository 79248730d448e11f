//! The `.pth` file by which every program of a Python environment gets a probe once it imports a GPU library.
//!
//! Python runs it at each start. So it is one short line that imports nothing, and does nothing if the package has gone.

use std::env;
use std::fs;
use std::path::Path;
use std::path::PathBuf;

use anyhow::Context;
use anyhow::Result;
use anyhow::bail;

use crate::package;

const FILE: &str = "vramscope-scripts.pth";
const HEAD: &str = "# Loads vramscope's probe when a GPU library is imported. `vramscope uninstall` removes this file.";
/// `importlib.util.find_spec` asks the same finders, and imports nothing.
const HOOK: &str = r#"
import os, sys
class Hook:
 names = {"torch", "cupy", "numba.cuda", "pycuda", "jax", "tensorflow", "rmm", "cuda", "tensorrt", "warp"}
 def find_spec(self, name, path=None, target=None):
  if name in self.names and sys._getframe(2).f_code.co_name != "find_spec":
   Hook.names, file, scope = (), FOLDER + "/_boot.py", {}
   if os.access(file, os.R_OK):
    with open(file, "rb") as source:
     exec(compile(source.read(), file, "exec"), scope)
    scope["boot_late"](FOLDER, True)
if all(type(finder).__module__ != __name__ for finder in sys.meta_path):
 sys.meta_path.insert(0, Hook())
"#;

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
    let folder =
        site_packages(&package).context("vramscope is in no Python environment. Activate one, or install it in one")?;
    let file = folder.join(FILE);
    if file.exists() && !is_ours(&file) {
        bail!("{} was not written by vramscope. Rename it, and install again.", file.display());
    }
    // As bytes, since Python reads the file in the locale's encoding.
    let (code, path) = (HOOK.as_bytes().escape_ascii(), package.as_bytes().escape_ascii());
    let line =
        format!("import os; exec(b'{code}', {{'__name__': 'vramscope_hook', 'FOLDER': os.fsdecode(b'{path}')}})");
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
