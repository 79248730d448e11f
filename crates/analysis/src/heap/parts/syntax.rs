//! Reads the part of a path that follows its root. The text is only compared with names, and never evaluated.

use vramscope_protocol::{
    problem::{Problem, Result},
    text::clip,
};

use crate::heap::path::{Hop, is_word};

/// In characters, and in steps.
const MAX_LENGTH: usize = 2000;
const MAX_STEPS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Accessor {
    Attribute(String),
    Index(i64),
    Name(String),
    /// Any other key, without its spaces.
    Key(String),
    Every,
    Keys,
    /// `.parameters()`: every parameter and buffer below.
    Weights,
    /// A variable of a function, or of any of the user's.
    Local(Option<String>, String),
    Function(String),
    Via(String),
    /// The autograd graph of a tensor, and not the tensor.
    Graph,
}

fn without_spaces(text: &str) -> String {
    text.replace(' ', "").replace('"', "'")
}

impl Accessor {
    pub fn matches(&self, hop: &Hop) -> bool {
        match (self, hop) {
            (Self::Attribute(typed) | Self::Name(typed), Hop::Attribute(name) | Hop::Table { name, .. }) => {
                typed == name
            }
            (Self::Attribute(typed) | Self::Name(typed), Hop::Name(name)) => typed == name,
            (Self::Attribute(typed), Hop::Attributes) => typed == "__dict__",
            // `named_modules()` writes an index so.
            (Self::Attribute(typed), Hop::Index(index)) => typed.parse() == Ok(*index),
            (Self::Index(typed), Hop::Index(index)) => typed == index,
            (Self::Key(typed), Hop::Key(key)) => *typed == without_spaces(key),
            (Self::Every, Hop::Index(_) | Hop::Name(_) | Hop::Key(_) | Hop::Every)
            | (Self::Keys, Hop::Keys)
            | (Self::Graph, Hop::Graph) => true,
            (Self::Local(inside, typed), Hop::Local { function, name }) => {
                typed == name && inside.as_ref().is_none_or(|inside| inside == function)
            }
            (Self::Function(typed), Hop::Frame(function) | Hop::Closure { function, .. }) => typed == function,
            (Self::Via(typed), Hop::Via(what)) => typed == what,
            _ => false,
        }
    }
}

/// The path as it is after a paste or a shell: with plain quotes and arrows, and nothing around it.
pub fn tidy(typed: &str) -> Result<String> {
    if typed.chars().count() > MAX_LENGTH {
        return Err(Problem::invalid(format!(
            "A part's name can have at most {MAX_LENGTH} characters. Use the part's id."
        )));
    }
    let text = typed.trim().trim_matches('`').replace(['‘', '’'], "'").replace(['“', '”'], "\"").replace(" -> ", " → ");
    Ok(match (text.strip_prefix("gradients of "), text.strip_prefix("weights of ")) {
        (Some(model), _) => format!("{model}.grad"),
        (_, Some(model)) => format!("{model}.parameters()"),
        _ => text,
    })
}

pub fn split_word(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()))
}

/// A string literal's value, and what follows it.
fn quoted(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut value, mut characters) = (String::new(), text.strip_prefix(quote)?.chars());
    loop {
        match characters.next()? {
            '\\' => value.push(characters.next()?),
            end if end == quote => return Some((value, characters.as_str())),
            other => value.push(other),
        }
    }
}

/// `text` follows an opening bracket.
fn item(text: &str) -> Option<(Accessor, &str)> {
    let text = text.trim_start();
    let string = quoted(text, '\'').or_else(|| quoted(text, '"'));
    if let Some((name, rest)) = string.and_then(|(name, rest)| Some((name, rest.trim_start().strip_prefix(']')?))) {
        return Some((Accessor::Name(name), rest));
    }
    let (inside, rest) = text.split_once(']')?;
    let step = match inside.trim_end() {
        "*" | ":" => Accessor::Every,
        "" | "…" => return None,
        word if word.parse::<i64>().is_ok() => Accessor::Index(word.parse().ok()?),
        // A shell takes the quotes off a key.
        word if is_word(word) && !["None", "True", "False"].contains(&word) => Accessor::Name(word.into()),
        tuple if tuple.contains(',') && !tuple.starts_with('(') => Accessor::Key(without_spaces(&format!("({tuple})"))),
        other => Accessor::Key(without_spaces(other)),
    };
    Some((step, rest))
}

/// `text` follows an arrow.
fn arrow(text: &str) -> Option<(Accessor, &str)> {
    let (head, after) = text.split_once(" → ").map_or((text, None), |(head, after)| (head, Some(after)));
    let function = head
        .strip_suffix("()")
        .filter(|name| !name.contains('[') && !name.ends_with(".keys") && !name.ends_with(".parameters"));
    match (function, after.map(split_word)) {
        (Some(function), Some((name, rest))) => Some((Accessor::Local(Some(function.into()), name.into()), rest)),
        (Some(function), None) => Some((Accessor::Function(function.into()), "")),
        (None, _) if text == "autograd graph" => Some((Accessor::Graph, "")),
        (None, _) => Some(split_word(text))
            .filter(|(what, _)| !what.is_empty())
            .map(|(what, rest)| (Accessor::Via(what.into()), rest)),
    }
}

fn step(text: &str) -> Option<(Accessor, &str)> {
    if let Some(rest) = text.strip_prefix('.') {
        return match split_word(rest) {
            ("keys", rest) if rest.starts_with("()") => Some((Accessor::Keys, &rest[2..])),
            ("parameters", "()") => Some((Accessor::Weights, "")),
            ("", rest) => Some((Accessor::Every, rest.strip_prefix('*')?)),
            (name, rest) => Some((Accessor::Attribute(name.into()), rest)),
        };
    }
    text.strip_prefix('[').and_then(item).or_else(|| arrow(text.strip_prefix(" → ")?))
}

pub fn parse(text: &str) -> Result<Vec<Accessor>> {
    let (mut steps, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let fault = || {
            Problem::invalid(format!(
                "The path cannot be parsed at {:?}. Write attributes and items, as in model.layers[*].cache, or use \
                 the part's id.",
                clip(rest, 40)
            ))
        };
        let (next, after) = step(rest).ok_or_else(fault)?;
        steps.push(next);
        rest = after;
    }
    match steps.len() {
        ..=MAX_STEPS => Ok(steps),
        _ => Err(Problem::invalid(format!(
            "A path can have at most {MAX_STEPS} steps. Give a part that is closer to its holder."
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::heap::path::in_full;

    #[test]
    fn every_path_that_is_written_reads_back() {
        let texts = ["a", "é_1", "it's", "a]b", "a.b", "x → y", "\\", "\"", "*", "7", " "];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut hop = || match (random.u8(..8), random.choice(texts).unwrap().to_owned()) {
                (0, name) => Hop::Attribute(name),
                (1, name) => Hop::Name(name),
                (2, _) => Hop::Index(random.i64(-3..99)),
                (3, _) => Hop::Key(random.choice(["(1, 'a')", "<Foo 2>", "None", "1.5"]).unwrap().into()),
                (4, _) => Hop::Local { function: random.choice(["A.f", "<lambda>"]).unwrap().into(), name: "x".into() },
                (5, _) => Hop::Via("partial".into()),
                (6, _) => Hop::Keys,
                _ => Hop::Every,
            };
            let hops = [hop(), hop(), hop()];
            let steps = parse(&in_full("", &hops)).unwrap();
            assert!(steps.len() == 3 && steps.iter().zip(&hops).all(|(step, hop)| step.matches(hop)), "{hops:?}");
        }
    }

    #[test]
    fn a_key_may_be_typed_in_any_of_pythons_ways() {
        let read = |typed| parse(&tidy(typed).unwrap()).unwrap();
        for typed in ["[\"a\"]", "[ 'a' ]", "[a]", " `[‘a’]`\r\n"] {
            assert_eq!(read(typed), read("['a']"));
        }
        assert_eq!(read("[1, \"a\"]"), read("[(1,'a')]"));
    }

    #[test]
    fn code_is_no_path() {
        for typed in [".f()", "[0", ".", "[]", "; import os", ".a … .b", &".a".repeat(101)] {
            assert_eq!(parse(typed).unwrap_err().status, 400, "{typed}");
        }
    }
}
