//! Makes pasted text comparable. Terminals wrap lines anywhere, and launchers and loggers put a prefix on each. So
//! colours and prefixes are taken off, and then every space.

use std::{collections::BTreeMap, sync::LazyLock};

use regex_lite::Regex;

/// What goes before a line's own text: a rank, a host or a job, a time, a log level, or a quoting mark.
static PREFIX: LazyLock<Regex> = LazyLock::new(|| {
    let parts = [
        r"\[[^\]]*[A-Za-z:][^\]]*\]:?|\[[\d,]+\](?:<std\w+>)?:",
        r"\([^()]*pid=[^()]*\)",
        r"(?:[A-Z]?\d{2,4}[-/]?\d\d(?:[-/]\d\d)?[ T])?\d\d:\d\d:\d\d[\d.,+Z]*(?:-\d\d:?\d\d)?:?",
        r"(?:ERROR|WARNING|INFO|CRITICAL)\b:?",
        r"std(?:out|err) [FP] |\d+\.\ds\s+\d+\s",
        r"[\w.-]*\d: |[\w.-]+ +\| ",
        r"E  |- |[#>|│┃]",
    ];
    Regex::new(&format!(r"^(?:\s*(?:{}))+", parts.join("|"))).expect("it is a constant")
});
static RANK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:rank|default|pid=) ?\d+|^\s*[\w.-]*\d: |^\[[\d,]+\]").expect("it is a constant"));
/// vLLM's workers are known by their prefix alone.
static VLLM: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)\((?:Vllm|EngineCore|APIServer|Worker_[A-Z]P|RayWorkerWrapper)[^()]*pid=")
        .expect("it is a constant")
});
/// A colour whose escape character is spelt out or lost.
static COLOUR: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?:\^\[|\\(?:u001b|x1b|033|e))?\[[\d;]+m").expect("it is a constant"));
/// No prefix is longer, or has one of these in it.
const LONGEST_PREFIX: usize = 160;
const OWN_WORDS: [&str; 9] = ["memory", "alloc", "exhaust", "oom ", "limit", "inuse", "mib", "gib", "bytes"];

/// The length of the prefix that `line` shares with its neighbour, whatever their numbers. It ends in a separator.
fn shared_prefix(line: &str, neighbour: &str) -> usize {
    let is_variable = |byte: &u8| byte.is_ascii_digit() || *byte == b' ';
    let mut theirs = neighbour.bytes().filter(|byte| !is_variable(byte));
    let ours = line.bytes().enumerate().take(LONGEST_PREFIX).filter(|(_, byte)| !is_variable(byte));
    let shared = ours.take_while(|(_, byte)| theirs.next() == Some(*byte)).last().map_or(0, |(at, _)| at + 1);
    let shared = String::from_utf8_lossy(&line.as_bytes()[..shared]).to_ascii_lowercase();
    let own = OWN_WORDS.iter().filter_map(|word| shared.find(word)).min().unwrap_or(shared.len());
    shared[..own].rfind([':', ']', '|']).max(shared[..own].rfind(" -").map(|at| at + 1)).map_or(0, |at| at + 1)
}

/// A container's log has a JSON record for each line, or for each piece of a long one.
fn without_records(pasted: &str) -> String {
    let text_of = |line: &str| {
        let record: serde_json::Value =
            serde_json::from_str(line.trim_start_matches('\u{feff}').trim().trim_end_matches(',')).ok()?;
        let whole_line = || {
            ["message", "MESSAGE", "textPayload", "msg"]
                .iter()
                .find_map(|key| record.get(key)?.as_str())
                .filter(|_| ["error", "exc_info", "exception", "traceback"].iter().all(|key| record.get(key).is_none()))
        };
        record
            .get("log")
            .and_then(|log| log.as_str())
            .map(String::from)
            .or_else(|| Some(format!("{}\n", whole_line()?)))
    };
    pasted
        .split_inclusive('\n')
        .map(|line| line.contains('{').then(|| text_of(line)).flatten().unwrap_or_else(|| line.into()))
        .collect()
}

/// Each rank's lines together, in lower case and without spaces, in the order in which the ranks first spoke.
pub fn squeeze(pasted: &str) -> Vec<String> {
    // A message inside JSON or a repr has its line ends spelt out, perhaps twice over.
    let spelt = [("\\\\", "\\"), ("\\n", "\n"), ("\\r", "\n"), ("\r", "\n"), ("\\t", " "), ("\t", " ")];
    let text = strip_ansi_escapes::strip_str(
        spelt.iter().fold(without_records(pasted), |text, (from, to)| text.replace(from, to)),
    );
    let text = COLOUR.replace_all(&text, "");
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    let (mut ranks, mut speaker) = (BTreeMap::<&str, (usize, String)>::new(), "");
    for (at, line) in lines.iter().enumerate() {
        let known = |from: usize| from + PREFIX.find(&line[from..]).map_or(0, |found| found.end());
        let neighbours = [at.wrapping_sub(1), at + 1].into_iter().filter_map(|at| lines.get(at));
        let shared = neighbours.map(|neighbour| shared_prefix(line, neighbour)).max().unwrap_or(0);
        let (prefix, own) = line.split_at(known(known(0).max(shared)));
        speaker = RANK.find(prefix).map_or(speaker, |rank| rank.as_str());
        let order = ranks.len();
        let kept = own.chars().filter(|c| c.is_ascii_graphic() && !"|*".contains(*c)).map(|c| c.to_ascii_lowercase());
        let start = || (order, if VLLM.is_match(prefix) { "vllm/".into() } else { String::new() });
        ranks.entry(speaker).or_insert_with(start).1.extend(kept);
    }
    let has_ranks = ranks.keys().filter(|speaker| !speaker.is_empty()).count() > 1;
    let mut ranks: Vec<_> = ranks.into_values().collect();
    ranks.sort();
    let texts = ranks.into_iter().map(|(_, text)| text);
    if has_ranks { texts.collect() } else { vec![texts.collect()] }
}
