//! The one check on deleting: whether live code could still look a name up.
//!
//! Whether a program will read an object again cannot be decided, so this asks only whether code has the name. Every
//! function counts, however it is reached. It errs towards keeping, and misses a name that is computed at run time.

pub mod bytecode;

use bytecode::Words;

/// With one of these, code can reach the script's own variables as a module or a dictionary, and pass that on.
const WAYS_INTO_MAIN: [&str; 10] = [
    "__main__",
    "modules",
    "import_module",
    "__import__",
    "getmodule",
    "f_globals",
    "__globals__",
    "globals",
    "locals",
    "vars",
];
/// With one of these, any string may be a name.
const LOOKUPS_BY_STRING: [&str; 6] = ["globals", "locals", "vars", "getattr", "eval", "exec"];
/// With one of these, any word of a string may be.
const EVALUATORS: [&str; 6] = ["eval", "exec", "globals", "locals", "vars", "compile"];

/// The identity of a dictionary of globals.
pub type Namespace = usize;

/// A function, or the rest of a running frame.
pub struct LiveCode {
    /// As in `finish()`.
    pub title: String,
    pub namespace: Namespace,
    pub words: Words,
}

#[derive(Clone, Copy)]
pub enum Name<'a> {
    /// One of the script's or the notebook's own.
    Variable(&'a str, Namespace),
    /// Of any other module, of a class or of an object. Whoever has that owner can look it up.
    Attribute(&'a str),
}

fn words_in(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_')
}

impl LiveCode {
    fn names_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.words.globals.contains(*name) || self.words.attributes.contains(*name))
    }

    /// Whether it may take any text for a name. `model.eval()` is an attribute, and evaluates nothing.
    fn evaluates(&self) -> bool {
        EVALUATORS.iter().any(|name| self.words.globals.contains(*name))
    }

    /// Code that runs statements is a kind of prompt. Its stored text is input that has run, and names every variable.
    pub fn uses_stored_texts(&self) -> bool {
        self.evaluates() && !self.words.globals.contains("exec")
    }

    /// For a text that is stored where this code could get it.
    pub fn may_evaluate(&mut self, text: &str) {
        self.words.globals.extend(words_in(text).map(String::from));
    }

    fn has_string(&self, name: &str) -> bool {
        let is_in = |text: &String| words_in(text).any(|word| word == name);
        self.words.strings.contains(name) || (self.evaluates() && self.words.strings.iter().any(is_in))
    }

    /// Whether it could look the name up on whatever object it is given.
    pub fn has_attribute(&self, name: &str) -> bool {
        self.words.attributes.contains(name) || self.has_string(name)
    }
}

pub struct Lookups {
    code: Vec<LiveCode>,
    is_main_exposed: bool,
    /// Some code may be missing, so any name may be looked up.
    pub is_partial: bool,
}

impl Lookups {
    /// `is_main_imported` says that a module of the user's has `__main__` among its globals.
    pub fn new(code: Vec<LiveCode>, is_main_imported: bool) -> Self {
        Self {
            is_main_exposed: is_main_imported || code.iter().any(|one| one.names_any(&WAYS_INTO_MAIN)),
            code,
            is_partial: false,
        }
    }

    /// For a program that calls `drop("name")` itself: that string is the call's argument, and no lookup.
    pub fn ignore_arguments(&mut self, typed: &[String]) {
        for code in self.code.iter_mut().filter(|code| code.names_any(&["drop"])) {
            if !LOOKUPS_BY_STRING.iter().any(|name| code.words.globals.contains(*name)) {
                code.words.strings.retain(|text| !typed.contains(text));
            }
        }
    }

    fn title_of(&self, could: impl Fn(&&LiveCode) -> bool) -> Option<&str> {
        let unseen = self.is_partial.then_some("code that the search did not reach");
        self.code.iter().find(could).map(|code| &*code.title).or(unseen)
    }

    /// The title of some code that could still look the name up.
    pub fn user_of(&self, name: Name) -> Option<&str> {
        let could = |code: &&LiveCode| match name {
            Name::Variable(name, namespace) => {
                (code.namespace == namespace && (code.words.globals.contains(name) || code.has_string(name)))
                    || (self.is_main_exposed && code.has_attribute(name))
            }
            Name::Attribute(name) => code.has_attribute(name),
        };
        self.title_of(could)
    }

    /// The same for a module's global, which the module's own code, or code after `import *`, has as a plain name.
    pub fn user_of_global(&self, name: &str) -> Option<&str> {
        let could = |code: &&LiveCode| code.words.globals.contains(name) || code.has_attribute(name);
        self.title_of(could)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: Namespace = 1;
    const OTHER: Namespace = 2;

    /// Each word is a global, a `.attribute` or a `'string`.
    fn code(namespace: Namespace, words: &[&str]) -> LiveCode {
        let mut found = Words::default();
        for word in words {
            match word.split_at(1) {
                (".", name) => found.attributes.insert(name.into()),
                ("'", text) => found.strings.insert(text.into()),
                _ => found.globals.insert(word.to_string()),
            };
        }
        LiveCode { title: "f()".into(), namespace, words: found }
    }

    fn keeps_variable(all: Vec<LiveCode>) -> bool {
        Lookups::new(all, false).user_of(Name::Variable("model", MAIN)).is_some()
    }

    #[test]
    fn after_a_search_that_stopped_short_every_name_is_kept() {
        let lookups = Lookups { is_partial: true, ..Lookups::new(Vec::new(), false) };
        assert!(lookups.user_of(Name::Variable("model", MAIN)).and(lookups.user_of_global("model")).is_some());
    }

    #[test]
    fn a_variable_is_kept_for_code_that_has_its_namespace() {
        assert!(keeps_variable(vec![code(MAIN, &["model"])]));
        assert!(keeps_variable(vec![code(MAIN, &["'model"])]));
        assert!(keeps_variable(vec![code(MAIN, &["eval", "'model.size + 1"])]));
        assert!(!keeps_variable(vec![code(MAIN, &[".eval", "'loading the model", ".model"])]));
        assert!(!keeps_variable(vec![code(OTHER, &["model", ".model", "'model"])]));
    }

    #[test]
    fn a_variable_is_kept_for_other_code_once_any_code_can_reach_main() {
        assert!(keeps_variable(vec![code(OTHER, &[".__main__", ".model"])]));
        assert!(keeps_variable(vec![code(MAIN, &["globals"]), code(OTHER, &["'model"])]));
        assert!(Lookups::new(vec![code(OTHER, &[".model"])], true).user_of(Name::Variable("model", MAIN)).is_some());
    }

    #[test]
    fn a_modules_global_is_kept_for_any_code_that_has_its_name() {
        for word in ["INDEX", ".INDEX", "'INDEX"] {
            assert_eq!(Lookups::new(vec![code(MAIN, &[word])], false).user_of_global("INDEX"), Some("f()"));
        }
        assert_eq!(Lookups::new(vec![code(MAIN, &["INDEX"])], false).user_of(Name::Attribute("INDEX")), None);
    }

    #[test]
    fn the_argument_of_the_programs_own_drop_is_no_lookup() {
        let is_kept = |words| {
            let mut lookups = Lookups::new(vec![code(MAIN, words)], false);
            lookups.ignore_arguments(&["model".into()]);
            lookups.user_of(Name::Variable("model", MAIN)).is_some()
        };
        assert_eq!([is_kept(&[".drop", "'model"]), is_kept(&[".drop", "'model", "globals"])], [false, true]);
    }
}
