//! The paths of modules as they are shown: without wrappers, and with like layers folded into one.

use rustc_hash::FxHashMap;

use super::log::Module;

/// The attributes through which wrappers have the module that the user wrote.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// So many siblings of one class, with names such as `block_1`, are like layers. PyTorch's own, such as `conv1`, are not.
const LEAST_NUMBERED: usize = 3;

fn without_number(path: &str) -> &str {
    path.trim_end_matches(|last: char| last.is_ascii_digit())
}

/// For each module, its names, with `*` for a layer's number. With `has_several` models, each starts with its own's class.
pub fn fold(modules: &[Module], has_several: bool) -> Vec<Vec<String>> {
    let family = |module: &'_ Module| (module.root, without_number(&module.path).to_owned(), module.class.clone());
    let mut counts = FxHashMap::<_, usize>::default();
    modules
        .iter()
        .filter(|module| !module.is_builtin)
        .for_each(|module| *counts.entry(family(module)).or_default() += 1);
    let layers = modules.iter().filter(|module| counts.get(&family(module)) >= Some(&LEAST_NUMBERED));
    let layers: rustc_hash::FxHashSet<_> = layers.map(|module| (module.root, &*module.path)).collect();
    let folded = |module: &Module| {
        let (mut names, mut end) =
            (Vec::from_iter(has_several.then(|| modules[module.root as usize].class.clone())), 0);
        for name in module.path.split_terminator('.') {
            end += name.len() + 1;
            let is_layer = without_number(name).is_empty() || layers.contains(&(module.root, &module.path[..end - 1]));
            match is_layer {
                true => names.push(format!("{}*", without_number(name))),
                false => names.extend((!WRAPPERS.contains(&name)).then(|| name.into())),
            }
        }
        names
    };
    modules.iter().map(folded).collect()
}
