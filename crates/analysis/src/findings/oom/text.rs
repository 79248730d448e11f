//! Finds phrases and sizes in text that has no spaces or capitals, as `paste::squeeze` leaves it.

/// A longer name comes before one that it ends in.
const UNITS: [(&str, u32); 15] = [
    ("bytes", 0),
    ("kib", 1),
    ("mib", 2),
    ("gib", 3),
    ("tib", 4),
    ("pib", 5),
    ("eib", 6),
    ("kb", 1),
    ("mb", 2),
    ("gb", 3),
    ("tb", 4),
    ("eb", 6),
    ("b", 0),
    ("m", 2),
    ("g", 3),
];

pub fn is_numeric(c: char) -> bool {
    c.is_ascii_digit() || c == '.' || c == ','
}

fn bytes(number: &str, power: u32) -> Option<f64> {
    Some(number.trim_matches(['.', ',']).replace(',', "").parse::<f64>().ok()? * 1024_f64.powi(power as i32))
}

/// The count of bytes with which `text` starts. At the very end it may have been cut short, and so it is none.
pub fn leading_count(text: &str) -> Option<f64> {
    let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
    let is_cut_unit = UNITS.iter().any(|(name, _)| name.starts_with(rest));
    bytes(number, 0).filter(|_| !is_cut_unit && !number.trim_end_matches('.').contains('.'))
}

/// The size with which `text` starts. Without its unit, as in a paste that was cut there, it is none.
pub fn leading(text: &str) -> Option<f64> {
    let (number, rest) = text.split_at(text.find(|c| !is_numeric(c))?);
    // In `InUse: 123 MaxInUse`, the M is no unit.
    let is_unit = |(name, _): &&(&str, u32)| {
        rest.strip_prefix(name).is_some_and(|after| name.len() > 1 || !after.starts_with(char::is_alphabetic))
    };
    let (unit, power) = UNITS.iter().find(is_unit)?;
    // `2.99GiB (3206250496B)` has the exact figure too.
    let exact = rest[unit.len()..]
        .strip_prefix('(')
        .and_then(|rest| rest.trim_start_matches("roundedto").split_once([')', 'b']));
    exact.and_then(|(exact, _)| exact.parse().ok()).filter(|_| *power > 0).or(bytes(number, *power))
}

fn trailing(text: &str) -> Option<f64> {
    let (rest, power) = UNITS.iter().find_map(|(name, power)| Some((text.strip_suffix(name)?, *power)))?;
    bytes(&rest[rest.trim_end_matches(is_numeric).len()..], power)
}

#[derive(Clone, Copy)]
pub struct Text<'a>(pub &'a str);

impl Text<'_> {
    /// From the last of these phrases on.
    pub fn since_last(self, phrases: &[&str]) -> Option<Self> {
        Some(Self(&self.0[phrases.iter().filter_map(|phrase| self.0.rfind(phrase)).max()?..]))
    }

    pub fn has(self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.0.contains(phrase))
    }

    /// The size that follows the first of these phrases to have one.
    pub fn after(self, phrases: &[&str]) -> Option<u64> {
        let after = |phrase: &&str| self.0.split(phrase).skip(1).find_map(leading);
        phrases.iter().find_map(after).map(|bytes| bytes as u64)
    }

    /// An `InUse` that ends the text is whole if it has as many digits as the `limit`.
    pub fn whole_last_line(self, limit: Option<u64>) -> Option<u64> {
        let bytes: u64 = self.0.split_once("inuse:")?.1.parse().ok()?;
        (bytes.checked_ilog10() == limit?.checked_ilog10()).then_some(bytes)
    }

    /// Like `after`, for a library that may leave the unit out.
    pub fn count_after(self, phrases: &[&str]) -> Option<u64> {
        let after = |phrase: &&str| self.0.split(phrase).skip(1).find_map(|rest| leading(rest).or(leading_count(rest)));
        phrases.iter().find_map(after).map(|bytes| bytes as u64)
    }

    pub fn before(self, phrases: &[&str]) -> Option<u64> {
        let before = |phrase: &&str| self.0.match_indices(phrase).find_map(|(at, _)| trailing(&self.0[..at]));
        phrases.iter().find_map(before).map(|bytes| bytes as u64)
    }
}
