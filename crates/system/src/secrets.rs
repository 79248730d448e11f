//! Masks the secrets in a command line, which would otherwise reach recordings, history and the page.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

const MASK: &str = "***";
/// A name that ends in one of these words has a secret for its value.
const SECRET_WORDS: [&str; 12] = [
    "password",
    "passwd",
    "pass",
    "passphrase",
    "secret",
    "credential",
    "credentials",
    "auth",
    "authorization",
    "apikey",
    "authtoken",
    "pgpassword",
];
/// Before `key`, these make it a secret. Any other key is a dictionary's.
const SECRET_KEYS: [&str; 14] = [
    "api",
    "access",
    "secret",
    "private",
    "license",
    "auth",
    "session",
    "master",
    "account",
    "encryption",
    "wandb",
    "openai",
    "hf",
    "ngc",
];
/// Before `token`, these make it a piece of text.
const TEXT_TOKENS: [&str; 24] = [
    "bos",
    "eos",
    "pad",
    "unk",
    "sep",
    "cls",
    "mask",
    "start",
    "end",
    "stop",
    "special",
    "image",
    "placeholder",
    "initializer",
    "prefix",
    "per",
    "max",
    "min",
    "first",
    "last",
    "next",
    "new",
    "num",
    "no",
];
/// Nobody reads further than this, and a long script may follow `-c`.
const MAX_BYTES_READ: usize = 8192;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("it is a constant")
}

/// It goes by whole words, so `--tokenizer` and `--max-tokens` are no secrets.
fn is_secret(name: &str) -> bool {
    static WORD: LazyLock<Regex> = LazyLock::new(|| regex("[A-Z]?[a-z]+|[A-Z]+"));
    let words: Vec<_> = WORD.find_iter(name).map(|word| word.as_str().to_lowercase()).collect();
    let mut from_end = words.iter().rev().map(String::as_str);
    match (from_end.next(), from_end.next()) {
        (Some("token"), before) => before.is_none_or(|word| !TEXT_TOKENS.contains(&word)),
        (Some("key" | "keys"), Some(before)) => SECRET_KEYS.contains(&before),
        (Some("key"), None) => name.starts_with('-'),
        (Some("pass"), Some("forward" | "backward" | "single" | "two" | "first" | "second")) | (_, Some("no")) => false,
        (last, _) => last.is_some_and(|word| SECRET_WORDS.contains(&word)),
    }
}

/// For one argument, which may be a whole command, a URL, a header or JSON.
fn mask_inside(text: &str) -> String {
    static NAME: LazyLock<Regex> = LazyLock::new(|| regex(r"[\w.-]+"));
    static VALUE: LazyLock<Regex> =
        LazyLock::new(|| regex(r#"^(["']?(?:=|: ?)|\s+)("[^"]*"|'[^']*'|(?:Bearer |Basic |[Tt]oken )?[^\s&"']+)"#));
    static IN_URL: LazyLock<Regex> = LazyLock::new(|| regex(r"(://[^\s/:@]*:)(\d+/)?[^\s]*@"));
    static KNOWN: LazyLock<Regex> =
        LazyLock::new(|| regex(r"\b(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-)[\w-]*[A-Za-z0-9]{20}[\w-]*"));
    let (mut shown, mut done) = (String::new(), 0);
    for name in NAME.find_iter(text).filter(|name| is_secret(name.as_str())) {
        let Some(found) = VALUE.captures(&text[name.end()..]).filter(|_| name.start() >= done) else { continue };
        let (separator, is_flag) = (&found[1], name.as_str().starts_with('-'));
        if separator.trim().is_empty() && (!is_flag || found[2].starts_with("--")) {
            continue;
        }
        shown += &format!("{}{separator}{MASK}", &text[done..name.end()]);
        // A value that the shell gave as one argument may have any character.
        let is_whole = name.start() == 0 && separator == "=" && (is_flag || !text.contains(' '));
        done = if is_whole { text.len() } else { name.end() + found[0].len() };
    }
    shown += &text[done..];
    // Digits and a slash after the colon are a port.
    let in_url = |found: &Captures| found.get(2).map_or_else(|| format!("{}{MASK}@", &found[1]), |_| found[0].into());
    KNOWN.replace_all(&IN_URL.replace_all(&shown, in_url), MASK).into()
}

pub fn without_secrets(arguments: &[String]) -> Vec<String> {
    let is_secret_flag = |word: &String| word.starts_with('-') && !word.contains(['=', ' ']) && is_secret(word);
    let (mut shown, mut left, mut is_in_list) = (Vec::new(), MAX_BYTES_READ, false);
    for (at, argument) in arguments.iter().enumerate() {
        // vLLM's `--api-key` takes several.
        is_in_list &= !argument.starts_with('-');
        let is_value = is_in_list || (at > 0 && is_secret_flag(&arguments[at - 1]) && !argument.starts_with("--"));
        let start: String = argument.chars().take(left).collect();
        is_in_list |= argument == "--api-key";
        left = left.saturating_sub(argument.len());
        shown.push(if is_value { MASK.into() } else { mask_inside(&start) });
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A bar divides the arguments.
    fn shown(command: &str) -> String {
        without_secrets(&command.split('|').map(String::from).collect::<Vec<_>>()).join("|")
    }

    #[test]
    fn a_secret_is_masked_however_it_is_passed() {
        for (command, expected) in [
            ("serve|--token|a b|model", "serve|--token|***|model"),
            ("--api-key=a&b c|--hub_token|-x|--apiKey|k", "--api-key=***|--hub_token|***|--apiKey|***"),
            ("--api-key|a|b|--port|8", "--api-key|***|***|--port|8"),
            ("--ServerApp.token=a|wandb.api_key=k|HF_TOKEN=k", "--ServerApp.token=***|wandb.api_key=***|HF_TOKEN=***"),
            ("--db=postgres://ann:p@s/s@host/db", "--db=postgres://ann:***@host/db"),
            ("https://h/x?access_token=k&page=2", "https://h/x?access_token=***&page=2"),
            ("sh|-c|HF_TOKEN=k run --password 'a b' --lr 3", "sh|-c|HF_TOKEN=*** run --password *** --lr 3"),
            ("-H|Authorization: Bearer k", "-H|Authorization: ***"),
            (r#"{"api_key": "k", "n": 1}"#, r#"{"api_key": ***, "n": 1}"#),
            ("login|hf_abcdefghijklmnopqrstuvwxyz", "login|***"),
        ] {
            assert_eq!(shown(command), expected);
        }
    }

    #[test]
    fn what_only_looks_like_a_secret_stays() {
        for command in [
            "--tokenizer|gpt2|--max-tokens|5|--eos_token|</s>|--token-file|t.txt|--sort-key|loss",
            "--use_auth_token|--lr|3|--no-auth|data|--keyframes=4|hf_model_with_a_rather_long_name",
            "http://host:8080/a@b|the token is text|git@host:repo",
        ] {
            assert_eq!(shown(command), command);
        }
    }
}
