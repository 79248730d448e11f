//! Sizes, times and settings as people type them.

use std::time::Duration;

use vramscope_protocol::{
    MIB,
    problem::{self, Problem},
    rescue::{RescueChange, RescueLevel},
};

pub fn size(typed: &str) -> Result<u64, &'static str> {
    match parse_size::parse_size(typed.trim()) {
        // Taken as bytes, it would be met at once.
        Ok(1..MIB) if typed.trim().parse::<f64>().is_ok() => Err("the size has no unit. Write it as 40GiB or 500MiB"),
        parsed => parsed.map_err(|_| "this is not a size. Write it as 40GiB, 1.5GB or 500MiB"),
    }
}

pub fn duration(typed: &str) -> Result<Duration, String> {
    use humantime::DurationError::{InvalidCharacter, NumberExpected};
    humantime::parse_duration(&typed.trim().to_lowercase()).map_err(|error| match error {
        InvalidCharacter(_) | NumberExpected(_) => "this is not a time. Write it as 90s, 15min or 1.5h".into(),
        _ => format!("{error}. Write it as 90s, 15min or 2h"),
    })
}

fn is_off(typed: &str) -> bool {
    ["off", "never", "0"].contains(&typed.trim().to_lowercase().as_str())
}

pub fn seconds(typed: &str) -> Result<f64, String> {
    duration(typed).map(|time| time.as_secs_f64())
}

pub fn seconds_or_off(typed: &str) -> Result<f64, String> {
    if is_off(typed) { Ok(0.0) } else { seconds(typed) }
}

pub fn size_or_off(typed: &str) -> Result<u64, String> {
    if is_off(typed) { Ok(0) } else { size(typed).map_err(Into::into) }
}

pub fn rescue_level(typed: &str) -> Result<RescueLevel, String> {
    let word = typed.trim().to_lowercase().replace('_', "-");
    let found = RescueLevel::ALL.into_iter().find(|level| level.word() == word);
    found.ok_or_else(|| "it must be off, empty-cache, reclaim or park".into())
}

pub const RESCUE_FLAGS: [&str; 5] = ["rescue", "idle", "wait", "spill", "park-after"];

/// `typed` gives a setting's text by the name of its flag, and `spell` the name as the user knows it.
pub fn rescue_change(
    typed: impl Fn(&str) -> Option<String>,
    spell: impl Fn(&str) -> String,
) -> problem::Result<RescueChange> {
    fn read<T>(found: Option<(String, String)>, parse: fn(&str) -> Result<T, String>) -> problem::Result<Option<T>> {
        let wrong = |name: &str, text: &str, why| Problem::invalid(format!("{name} cannot be {text:?}: {why}."));
        found.map(|(name, text)| parse(&text).map_err(|why| wrong(&name, &text, why))).transpose()
    }
    let find = |name| Some((spell(name), typed(name).filter(|text| !text.trim().is_empty())?));
    Ok(RescueChange {
        rescue: read(find("rescue"), rescue_level)?,
        idle_seconds: read(find("idle"), seconds)?,
        wait_seconds: read(find("wait"), seconds_or_off)?,
        spill_bytes: read(find("spill"), size_or_off)?,
        park_after_seconds: read(find("park-after"), seconds_or_off)?,
    })
}

/// The environment variable for the rescue setting that has this flag.
pub fn rescue_variable(flag: &str) -> String {
    format!("VRAMSCOPE_{}", flag.to_uppercase().replace('-', "_"))
}
