//! Messages that are known by their words. Each is one entry with its example, and the first that fits counts.

mod applications;
mod libraries;
mod lookalikes;
mod servers;

use vramscope_protocol::{finding::Cause, text::size};

pub use self::lookalikes::{HOST_RAM, KILLED};
use super::{
    Figures,
    text::{Text, leading, leading_count},
};

/// Phrases are in lower case. Their spaces do not count.
#[derive(Debug, PartialEq)]
pub struct Format {
    pub library: &'static str,
    /// The text has one phrase of each of these lists, and none of `unless`.
    signs: &'static [&'static [&'static str]],
    unless: &'static [&'static str],
    /// With none, the message's figures give the cause and the summary.
    pub cause: Option<Cause>,
    /// What comes before the size that was refused.
    requested: &'static [&'static str],
    /// What comes before the GPU's free memory.
    free: &'static [&'static str],
    /// `[… {phrase} …]` has the size after that phrase, or with `{#phrase}` the number. Without one it is left out.
    summary: &'static str,
    pub advice: &'static str,
    /// Whether the advice ends by pointing at the GPU's other processes.
    pub blames_others: bool,
    /// Whether the advice ends by saying where to see the host's free RAM.
    pub blames_ram: bool,
    example: &'static str,
}

fn all() -> impl Iterator<Item = &'static Format> {
    [lookalikes::FORMATS, applications::FORMATS, servers::FORMATS, libraries::FORMATS].into_iter().flatten()
}

/// All that the entries print, up to a summary's first figure.
pub fn sentences() -> impl Iterator<Item = &'static str> {
    let printed = |format: &'static Format| format.summary.split('[').take(1).chain([format.advice]);
    all().chain([&HOST_RAM, &KILLED]).flat_map(printed).filter(|words| !words.is_empty())
}

/// After the last such phrase that has one. A bracket is added, since a count may end the text.
fn figure(text: Text, phrase: &str) -> Option<u64> {
    let phrase = phrase.replace(' ', "");
    let read = |(at, _): (usize, &str)| {
        let rest = &text.0[at + phrase.len()..];
        let rest = format!("{})", &rest[..rest.len().min(60)]);
        leading(&rest).or(leading_count(&rest))
    };
    text.0.rmatch_indices(&phrase).find_map(read).map(|bytes| bytes as u64)
}

impl Format {
    const BLANK: Self = Self {
        library: "",
        signs: &[],
        unless: &[],
        cause: None,
        requested: &[],
        free: &[],
        summary: "",
        advice: "",
        blames_others: false,
        blames_ram: false,
        example: "",
    };

    pub fn matching(text: Text<'_>) -> impl Iterator<Item = &'static Self> {
        let has = move |phrases: &[&str]| phrases.iter().any(|phrase| text.0.contains(&phrase.replace(' ', "")));
        all().filter(move |format| format.signs.iter().all(|phrases| has(phrases)) && !has(format.unless))
    }

    pub fn requested(&self, text: Text) -> Option<u64> {
        self.requested.iter().find_map(|phrase| figure(text, phrase))
    }

    pub fn describe(&'static self, text: Text, found: Figures) -> Figures {
        let free = self.free.iter().find_map(|phrase| figure(text, phrase)).or(found.free);
        Figures { requested: self.requested(text), free, known: Some((self, self.summary(text))), ..found }
    }

    fn summary(&self, text: Text) -> String {
        let filled = |piece: &str| {
            let (before, rest) = piece.trim_end_matches(']').split_once('{')?;
            let (phrase, after) = rest.split_once('}')?;
            let figure = figure(text, phrase.trim_start_matches('#'))?;
            Some(format!("{before}{}{after}", if phrase.starts_with('#') { figure.to_string() } else { size(figure) }))
        };
        let mut pieces = self.summary.split('[');
        pieces.next().map(String::from).into_iter().chain(pieces.filter_map(filled)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::findings::oom::{
        message::{explain, no_message},
        title,
    };

    #[test]
    fn each_example_gets_its_own_entry() {
        for format in all().chain([&HOST_RAM, &KILLED]) {
            let finding = explain(format.example).expect(format.example);
            assert_eq!(
                (finding.library.as_deref().unwrap_or_default(), finding.advice.to_tips()[0].text.as_str()),
                (format.library, format.advice),
                "{}",
                format.example
            );
            assert_eq!(
                finding.requested_bytes.is_some(),
                format.cause.is_none() || format.requested.iter().any(|it| format.example.to_lowercase().contains(it)),
                "{}",
                format.example
            );
        }
    }

    #[test]
    fn a_verdict_is_no_error_and_changes_nothing_under_the_error() {
        for format in all().chain([&HOST_RAM, &KILLED]) {
            let finding = explain(format.example).unwrap();
            let printed = format!("{}. {}\n{}", title(&finding), finding.summary, finding.advice.text);
            assert_eq!(explain(&printed), Err(no_message()), "{printed}");
            let log = format!("{}\nvramscope: {printed}", format.example);
            assert_eq!(explain(&log), Ok(finding), "{log}");
        }
    }
}
