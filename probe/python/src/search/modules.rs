//! Tells the user's own modules from installed ones.

use pyo3::{prelude::*, types::PyDict};
use vramscope_analysis::ledger::lines::is_installed;

use super::{context::SearchContext, raw};

/// Whether the module with these globals is one that the user wrote, and did not install.
pub fn is_users_module(context: &SearchContext, globals: &Bound<PyDict>) -> bool {
    match text_in(globals, "__file__") {
        _ if globals.is(&context.variables) => true,
        // It is loaded from wherever the command is, which need not look like a place for packages.
        _ if package_of(globals).is_some_and(|package| package == "vramscope") => false,
        Some(file) => !is_installed(&file) && !context.install_folders.iter().any(|folder| file.starts_with(folder)),
        None => !package_of(globals).is_some_and(|package| context.standard_modules.contains(&package)),
    }
}

pub fn name_of(globals: &Bound<PyDict>) -> String {
    text_in(globals, "__name__").unwrap_or_default()
}

pub fn package_of(globals: &Bound<PyDict>) -> Option<String> {
    Some(text_in(globals, "__name__")?.split('.').next()?.into())
}

fn text_in(dict: &Bound<PyDict>, key: &str) -> Option<String> {
    raw::text(&dict.get_item(key).ok()??)
}
