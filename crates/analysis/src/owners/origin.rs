//! Finds the line of the user's, and the import, that an allocation came from.

use vramscope_protocol::{owner::Origin, text::clip};

use crate::ledger::lines::is_installed;

const MAX_NAME: usize = 100;

/// A frame of Python.
#[derive(Clone, Copy)]
pub struct Frame<'a> {
    pub file: &'a str,
    pub line: u32,
    pub is_module: bool,
    pub is_importing: bool,
}

/// What only the interpreter knows about files.
#[derive(Clone, Debug, Default)]
pub struct SourceFiles {
    /// The files that are a notebook's cells, with their numbers.
    pub cells: Vec<(String, u64)>,
    /// Folders of installed packages that do not look like such.
    pub install_folders: Vec<String>,
}

pub fn is_cell(file: &str) -> bool {
    file.contains("/ipykernel_") && !file.contains("ipykernel_launcher") || file.starts_with("<ipython-input")
}

impl SourceFiles {
    fn is_users(&self, file: &str) -> bool {
        !is_installed(file) && !self.install_folders.iter().any(|folder| file.starts_with(folder))
    }

    /// `keras.src` for `…/site-packages/keras/src/__init__.py`.
    fn module(&self, file: &str) -> String {
        let in_folder = || self.install_folders.iter().find_map(|folder| file.strip_prefix(folder));
        let inside = file.rsplit_once("-packages/").map(|(_, inside)| inside).or_else(in_folder).unwrap_or(file);
        let path = inside.trim_end_matches(".py").trim_end_matches("/__init__");
        if inside.len() < file.len() { path.replace('/', ".") } else { path.rsplit('/').next().unwrap_or(path).into() }
    }

    /// The innermost frame that is the user's or, where the program itself is installed, that of its script.
    pub fn origin(&self, innermost_first: &[Frame]) -> Option<Origin> {
        let at = innermost_first.iter().position(|frame| self.is_users(frame.file));
        let script = || innermost_first.iter().rposition(|frame| frame.is_module);
        let (inner, outer) = innermost_first.split_at(at.or_else(script)?);
        let Frame { file, line, is_importing, .. } = outer[0];
        let place = match self.cells.iter().find(|(cell, _)| cell == file) {
            Some((_, number)) => format!("In [{number}]"),
            None if is_cell(file) => "a cell".into(),
            None => clip(file.rsplit('/').next().unwrap_or(file), MAX_NAME),
        };
        let imported = inner.iter().rfind(|frame| frame.is_module).filter(|_| is_importing);
        let import = imported.map(|frame| clip(&self.module(frame.file), MAX_NAME));
        Some(Origin { line: format!("{place}:{line}"), import, size_bytes: 0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_import_is_named_as_the_user_wrote_it() {
        let frame = |file, line, is_module, is_importing| Frame { file, line, is_module, is_importing };
        let stack = [
            frame("/e/site-packages/tensorflow/context.py", 9, false, false),
            frame("/e/site-packages/keras/src/backend/__init__.py", 5, true, false),
            frame("/e/site-packages/keras/__init__.py", 7, true, true),
            frame("/home/a/train.py", 3, true, true),
        ];
        let Origin { line, import, .. } = SourceFiles::default().origin(&stack).unwrap();
        assert_eq!((&*line, import.as_deref()), ("train.py:3", Some("keras")));
    }
}
