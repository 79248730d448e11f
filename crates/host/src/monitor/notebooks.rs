//! Gives kernels their notebooks' present names, with as much of the folder as tells two of them apart.

use std::collections::HashMap;

use vramscope_analysis::names::distinct_names;
use vramscope_protocol::{process::Process, text::clip};
use vramscope_system::names::MAX_NAME;

/// By kernel id, a notebook's path or a console's name. A kernel itself knows only the one that it was started with.
pub type KernelNames = HashMap<String, String>;

/// Each process comes with the folder of the notebook that started it, if one did.
pub fn name_notebooks<'a>(processes: impl Iterator<Item = (&'a mut Process, Option<&'a str>)>, told: &KernelNames) {
    let with_path = |(process, folder): (&'a mut Process, Option<&str>)| {
        let present = told.get(process.kernel_id.as_ref()?).cloned();
        let path = present.or_else(|| Some(format!("{}/{}", folder?, process.name)))?;
        Some((process, path))
    };
    let (notebooks, paths): (Vec<_>, Vec<_>) = processes.filter_map(with_path).unzip();
    let names = distinct_names(&paths.iter().map(String::as_str).collect::<Vec<_>>());
    for (process, name) in notebooks.into_iter().zip(names) {
        process.name = clip(name, MAX_NAME);
    }
}
