//! `vramscope install` and `uninstall`: one start-up file in each of this user's IPython profiles, or the
//! hook for scripts.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use vramscope_host::{package, script_hook};

use crate::output::{self, say};

/// It sorts first, so the user's own start-up files can use `%vram`.
const FILE: &str = "startup/00-vramscope.py";
const HEAD: &str = "# Loads vramscope's probe, if it is still there. `vramscope uninstall` removes this file.";
/// Followed by how many of the folders above the file `install` made, which `uninstall` removes if they are empty.
const MADE: &str = "# Folders made for it: ";

/// As IPython finds it.
fn ipython_directory() -> Result<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let home = env::home_dir().context("This user has no home directory. Set IPYTHONDIR");
    if let Some(chosen) = variable("IPYTHONDIR") {
        return Ok(match chosen.strip_prefix("~") {
            Ok(rest) => home?.join(rest),
            Err(_) => std::path::absolute(chosen)?,
        });
    }
    let home = home?;
    let usual = home.join(".ipython");
    let old = variable("XDG_CONFIG_HOME").unwrap_or(home.join(".config")).join("ipython");
    Ok(if !usual.exists() && old.is_dir() && !old.is_symlink() { old } else { usual })
}

/// The file's place in the default profile and in every other.
fn places() -> Result<Vec<PathBuf>> {
    let directory = ipython_directory()?;
    let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
    let profiles = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"profile_"));
    let profiles = profiles.map(|entry| entry.path()).filter(|profile| profile.is_dir());
    let mut places: Vec<_> = profiles.chain([directory.join("profile_default")]).map(|at| at.join(FILE)).collect();
    places.sort();
    places.dedup();
    Ok(places)
}

/// If the file is ours, how many folders were made for it.
fn folders_made(file: &Path) -> Option<usize> {
    let text = fs::read_to_string(file).ok().filter(|text| text.starts_with(HEAD))?;
    Some(text.lines().find_map(|line| line.strip_prefix(MADE)?.parse().ok()).unwrap_or(0))
}

pub fn install(json: bool) -> Result<()> {
    let (files, load) = (places()?, package::loader(&package::folder()?, "None"));
    if let Some(foreign) = files.iter().find(|file| file.exists() && folders_made(file).is_none()) {
        bail!("{} was not written by vramscope. Rename that file, and install again.", foreign.display());
    }
    for file in &files {
        let missing = || file.ancestors().skip(1).take_while(|folder| !folder.exists()).count();
        let text = format!("{HEAD}\n{MADE}{}\n{load}\n", folders_made(file).unwrap_or_else(missing));
        (file.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| fs::write(file, text))
            .with_context(|| format!("Cannot write {}. Check the permissions, or set IPYTHONDIR", file.display()))?;
    }
    report(&files, json, "Wrote", "Every IPython kernel that you start from now on gets a probe, and %vram.");
    Ok(())
}

pub fn install_for_scripts(json: bool) -> Result<()> {
    let outcome =
        "Every program of this environment that starts from now on gets a probe once it imports a GPU library.";
    report(&[script_hook::install()?], json, "Wrote", outcome);
    Ok(())
}

pub fn uninstall(json: bool) -> Result<()> {
    let ours: Vec<_> = places()?.into_iter().filter_map(|file| Some((folders_made(&file)?, file))).collect();
    for (made, file) in &ours {
        fs::remove_file(file).with_context(|| format!("Cannot remove {}. Remove it by hand", file.display()))?;
        // One that IPython or the user has put something in since then stays.
        for folder in file.ancestors().skip(1).take(*made) {
            let _ = fs::remove_dir(folder);
        }
    }
    let files: Vec<_> = ours.into_iter().map(|(_, file)| file).chain(script_hook::uninstall()?).collect();
    let outcome = if files.is_empty() {
        "Nothing was installed, so nothing was removed."
    } else {
        "Running programs keep their probes until they restart."
    };
    report(&files, json, "Removed", outcome);
    Ok(())
}

fn report(files: &[PathBuf], json: bool, verb: &str, outcome: &str) {
    let names = files.iter().map(|file| file.display().to_string());
    if json {
        return output::json(&serde_json::json!({ "files": names.collect::<Vec<_>>() }));
    }
    names.map(|name| format!("{verb} {name}")).chain([outcome.into()]).for_each(say);
}
