//! Paths, written as their user would write them.

use vramscope_protocol::text::clip;

/// Pieces kept at each end of a long path.
const ENDS: usize = 4;
/// In characters.
pub const MAX_PATH: usize = 100;
const MAX_KEY: usize = 60;

/// One reference.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Hop {
    /// Nobody writes it: a cell, a traceback's next link.
    Hidden,
    Attribute(String),
    Index(i64),
    /// A string key.
    Name(String),
    /// Any other key, as it is to be shown.
    Key(String),
    /// Into a dictionary whose keys read as attributes.
    Attributes,
    /// Into a dictionary that an object serves as its own attributes or items, as a module does `_modules`.
    Table {
        name: String,
        has_attributes: bool,
    },
    /// Into a `threading.local`'s table of such dictionaries.
    Threads,
    /// Into a function's tuple of cells.
    Closure {
        function: String,
        names: Vec<String>,
    },
    Frame(String),
    Local {
        function: String,
        name: String,
    },
    /// Through something that has no syntax, named by its type.
    Via(String),
    /// Into an autograd graph, where a path ends.
    Graph,
    /// Into a dictionary's keys.
    Keys,
    /// Many like siblings.
    Every,
    /// The same, beside other siblings that have rows of their own.
    Others,
    /// The middle of a long chain.
    Skip,
}

impl Hop {
    /// What this hop means when it follows `before`.
    pub fn after(self, before: Option<&Hop>) -> Hop {
        match (before, self) {
            (Some(Hop::Attributes | Hop::Table { has_attributes: true, .. }), Hop::Name(name)) => match name.parse() {
                Ok(index) => Hop::Index(index),
                Err(_) => Hop::Attribute(name).after(None),
            },
            (Some(Hop::Threads), _) => Hop::Attributes,
            (Some(Hop::Closure { function, names }), Hop::Index(at)) if (at as usize) < names.len() => {
                Hop::Local { function: function.clone(), name: names[at as usize].clone() }
            }
            // torch.nn.Module serves these dictionaries' keys as its own attributes.
            (_, Hop::Attribute(name)) if ["_modules", "_parameters", "_buffers"].contains(&&*name) => {
                Hop::Table { name, has_attributes: true }
            }
            (_, hop) => hop,
        }
    }

    /// Whether it adds nothing to a path that goes on after it.
    pub fn is_silent(&self) -> bool {
        matches!(
            self,
            Hop::Hidden | Hop::Attributes | Hop::Table { .. } | Hop::Threads | Hop::Frame(_) | Hop::Closure { .. }
        )
    }

    fn text(&self, is_last: bool) -> Option<String> {
        Some(match self {
            Hop::Frame(function) | Hop::Closure { function, .. } if is_last => format!(" → {function}()"),
            Hop::Hidden | Hop::Attributes | Hop::Table { .. } | Hop::Threads | Hop::Frame(_) | Hop::Closure { .. } => {
                return None;
            }
            Hop::Attribute(name) if is_word(name) => format!(".{name}"),
            Hop::Index(index) => format!("[{index}]"),
            Hop::Name(name) | Hop::Attribute(name) => {
                format!("['{}']", name.replace('\\', "\\\\").replace('\'', "\\'"))
            }
            Hop::Key(key) => format!("[{key}]"),
            Hop::Local { function, name } => format!(" → {function}() → {name}"),
            Hop::Via(what) => format!(" → {what}"),
            Hop::Graph => " → autograd graph".into(),
            Hop::Keys => ".keys()".into(),
            Hop::Every => "[*]".into(),
            Hop::Others => "[…]".into(),
            Hop::Skip => " … ".into(),
        })
    }
}

/// The path as an expression that Python would evaluate, if it is one.
pub fn expression(variable: &str, hops: &[Hop]) -> Option<String> {
    let is_syntax = |(at, hop): (usize, &Hop)| match hop {
        Hop::Attribute(name) => is_identifier(name),
        Hop::Name(key) => !key.contains(char::is_control),
        Hop::Index(_) | Hop::Attributes | Hop::Table { .. } => true,
        Hop::Hidden => at == 0,
        _ => false,
    };
    (is_identifier(variable) && hops.iter().enumerate().all(is_syntax)).then(|| in_full(variable, hops))
}

fn is_identifier(text: &str) -> bool {
    is_word(text) && !text.starts_with(char::is_numeric)
}

pub fn is_word(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || c == '_')
}

fn pieces(hops: &[Hop]) -> Vec<String> {
    let last = hops.iter().rposition(|hop| *hop != Hop::Hidden);
    hops.iter().enumerate().filter_map(|(at, hop)| hop.text(Some(at) == last)).collect()
}

/// The path with nothing left out but what a `Skip` stands for.
pub fn in_full(root: &str, hops: &[Hop]) -> String {
    format!("{root}{}", pieces(hops).concat())
}

/// The path in at most `MAX_PATH` characters. A long one loses its middle.
pub fn render(root: &str, hops: &[Hop]) -> String {
    let shorten = |hop: &Hop| match hop {
        Hop::Name(key) => Hop::Name(clip(key, MAX_KEY)),
        other => other.clone(),
    };
    let all = pieces(&hops.iter().map(shorten).collect::<Vec<_>>());
    let gap = Hop::Skip.text(false).unwrap_or_default();
    let with_ends = |ends: usize| {
        if all.len() <= 2 * ends + 1 {
            return format!("{root}{}", all.concat());
        }
        let (head, tail) = (all[..ends].concat(), all[all.len() - ends..].concat());
        format!("{root}{}{gap}{}", head.trim_end_matches(&gap), tail.trim_start_matches(&gap))
    };
    let mut shorter = (1..=ENDS).rev().map(with_ends);
    shorter.find(|path| path.chars().count() <= MAX_PATH).unwrap_or_else(|| clip(&with_ends(1), MAX_PATH - 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(hops: impl IntoIterator<Item = Hop>) -> String {
        let mut read: Vec<Hop> = Vec::new();
        for hop in hops {
            read.push(hop.after(read.last()));
        }
        render("x", &read)
    }

    #[test]
    fn modules_read_as_attributes() {
        let name = |text: &str| Hop::Name(text.into());
        let hops = [Hop::Attributes, name("_modules"), name("0"), Hop::Attribute("_parameters".into()), name("weight")];
        assert_eq!(path(hops), "x[0].weight");
        assert_eq!(path([name("it's")]), "x['it\\'s']");
    }

    #[test]
    fn only_the_frame_that_holds_is_named() {
        let local = Hop::Local { function: "fit".into(), name: "model".into() };
        assert_eq!(path([Hop::Frame("outer".into()), Hop::Frame("fit".into()), local]), "x → fit() → model");
        assert_eq!(path([Hop::Frame("outer".into()), Hop::Frame("fit".into()), Hop::Hidden]), "x → fit()");
    }

    #[test]
    fn only_a_path_that_python_could_evaluate_is_an_expression() {
        let local = Hop::Local { function: "fit".into(), name: "losses".into() };
        assert_eq!(expression("x", &[Hop::Hidden, Hop::Attribute("a".into()), Hop::Index(1)]).unwrap(), "x.a[1]");
        assert_eq!(
            [expression("x", &[local]), expression("x", &[Hop::Every]), expression("a b", &[])],
            [None, None, None]
        );
    }

    #[test]
    fn long_paths_fold_in_the_middle() {
        assert_eq!(path((0..20).map(Hop::Index)), "x[0][1][2][3] … [16][17][18][19]");
    }
}
