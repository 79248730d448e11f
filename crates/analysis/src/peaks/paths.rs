//! The paths of modules as they are shown: without wrappers, and with like layers folded into one.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::log::Module;

/// The attributes through which wrappers have the module that the user wrote.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];
/// So many siblings of one class, with names such as `block_1`, are like layers. PyTorch's own, such as `conv1`, are not.
const LEAST_NUMBERED: usize = 3;

fn without_number(path: &str) -> &str {
    path.trim_end_matches(|last: char| last.is_ascii_digit())
}

/// For each module, whether it is an item of a list, or one of several siblings such as `block_1`.
pub fn numbered(modules: &[Module]) -> Vec<bool> {
    let family = |module: &'_ Module| (module.root, without_number(&module.path).to_owned(), module.class.clone());
    let mut counts = FxHashMap::<_, usize>::default();
    for module in modules.iter().filter(|module| !module.is_builtin) {
        *counts.entry(family(module)).or_default() += 1;
    }
    let is_numbered = |module: &Module| {
        let stem = without_number(&module.path);
        let is_item = stem.is_empty() || stem.ends_with('.');
        stem != module.path && (is_item || counts.get(&family(module)) >= Some(&LEAST_NUMBERED))
    };
    modules.iter().map(is_numbered).collect()
}

/// What like layers share: the class and, for PyTorch's own containers such as `Sequential`, the children's classes.
fn kinds(modules: &[Module]) -> Vec<(&str, BTreeSet<&str>)> {
    let mut children = FxHashMap::<_, BTreeSet<_>>::default();
    for module in modules {
        if let Some((parent, _)) = module.path.rsplit_once('.') {
            children.entry((module.root, parent)).or_default().insert(&*module.class);
        }
    }
    let inside = |module: &Module| children.get(&(module.root, &module.path)).filter(|_| module.is_builtin).cloned();
    modules.iter().map(|module| (&*module.class, inside(module).unwrap_or_default())).collect()
}

/// For each module, its names. `*` replaces a number only if several siblings have a number and all are alike, so a path
/// is also a pattern that matches no other kind of layer. With `has_several` models, each path starts with its model's class.
pub fn fold(modules: &[Module], is_numbered: &[bool], has_several: bool) -> Vec<Vec<String>> {
    let kinds = kinds(modules);
    let mut paths: Vec<Vec<String>> =
        modules.iter().map(|module| module.path.split_terminator('.').map(Into::into).collect()).collect();
    for depth in 0..paths.iter().map(Vec::len).max().unwrap_or(0) {
        // The children of parents that were folded are siblings too.
        let family = |at: usize, path: &[String]| {
            let stem = path.get(depth).map(|name| without_number(name)).filter(|stem| *stem != path[depth])?;
            Some((modules[at].root, path[..depth].to_vec(), stem.to_owned()))
        };
        let mut families = FxHashMap::<_, Vec<usize>>::default();
        for (at, path) in paths.iter().enumerate().filter(|(_, path)| path.len() == depth + 1) {
            family(at, path).into_iter().for_each(|family| families.entry(family).or_default().push(at));
        }
        families.retain(|_, members| {
            members.iter().all(|at| is_numbered[*at] && kinds[*at] == kinds[members[0]])
                && members.iter().any(|at| paths[*at] != paths[members[0]])
        });
        // Two stages of one class may have blocks of different classes. PyTorch's own, such as `Identity`, may stand in for any.
        let mut classes = FxHashMap::default();
        for (at, path) in paths.iter().enumerate().filter(|(at, _)| !modules[*at].is_builtin) {
            if let Some(family) = family(at, path).filter(|family| families.contains_key(family))
                && *classes.entry((family.clone(), &path[depth + 1..])).or_insert(&modules[at].class)
                    != &modules[at].class
            {
                families.remove(&family);
            }
        }
        for (at, path) in paths.iter_mut().enumerate() {
            if let Some((.., stem)) = family(at, path).filter(|family| families.contains_key(family)) {
                path[depth] = format!("{stem}*");
            }
        }
    }
    for (path, module) in paths.iter_mut().zip(modules) {
        path.retain(|name| !WRAPPERS.contains(&&**name));
        path.splice(..0, has_several.then(|| modules[module.root as usize].class.clone()));
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folded(tree: &[(&str, &str)]) -> Vec<String> {
        let module = |(path, class): &(&str, &str)| Module {
            path: (*path).into(),
            class: (*class).into(),
            is_builtin: *class == "Identity",
            ..Module::default()
        };
        let modules: Vec<_> = tree.iter().map(module).collect();
        fold(&modules, &numbered(&modules), false).iter().map(|path| path.join(".")).collect()
    }

    #[test]
    fn stages_are_folded_only_if_their_blocks_are_alike() {
        let stages = |last| [("0", "Stage"), ("0.0", "A"), ("0.1", "A"), ("1", "Stage"), ("1.0", last), ("1.1", last)];
        assert_eq!(folded(&stages("A")), ["*", "*.*", "*.*", "*", "*.*", "*.*"]);
        assert_eq!(folded(&stages("B")), ["0", "0.*", "0.*", "1", "1.*", "1.*"]);
        let blocks = [("0", "Block"), ("0.drop", "Identity"), ("1", "Block"), ("1.drop", "DropPath")];
        assert_eq!(folded(&blocks), ["*", "*.drop", "*", "*.drop"]);
    }
}
