//! Short names for files that may be called the same.

use std::collections::{BTreeSet, HashMap};

/// The ends of a path, from its last part to all of it.
fn endings(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(at, _)| &path[at + 1..]).chain([path])
}

/// For each path, its shortest ending that no other path has.
pub fn distinct_names<'a>(paths: &[&'a str]) -> Vec<&'a str> {
    let mut counts = HashMap::<&str, usize>::new();
    for ending in BTreeSet::from_iter(paths).into_iter().flat_map(|path| endings(path)) {
        *counts.entry(ending).or_default() += 1;
    }
    paths.iter().map(|path| endings(path).find(|ending| counts[ending] == 1).unwrap_or(path)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_only_the_folders_that_tell_it_apart() {
        let paths = ["/h/exp1/train", "/h/exp2/train", "train", "a/x/fit", "b/x/fit", "a/eval", "a/eval"];
        assert_eq!(distinct_names(&paths), ["exp1/train", "exp2/train", "train", "a/x/fit", "b/x/fit", "eval", "eval"]);
    }
}
