//! Figures as people read them, the same in the terminal, the page and a notebook.

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// `12.4 GiB`, `512 MiB`, `0 B`.
pub fn size(bytes: u64) -> String {
    let mut value = bytes as f64;
    let mut unit = 0;
    while value >= 1023.5 && unit + 1 < UNITS.len() {
        value /= 1024.0;
        unit += 1;
    }
    let decimals = usize::from(unit >= 3 || (unit > 0 && value < 9.95 && (value - value.round()).abs() >= 0.05));
    format!("{value:.decimals$} {}", UNITS[unit])
}

/// A size that may not be known.
/// A figure that is known to lie between two bounds, or only above one.
pub fn bounded(least_bytes: u64, most_bytes: Option<u64>) -> String {
    match most_bytes.map(size) {
        Some(most) if most == size(least_bytes) => most,
        Some(most) => format!("{} to {most}", size(least_bytes)),
        None => format!("at least {}", size(least_bytes)),
    }
}

pub fn maybe_size(bytes: Option<u64>) -> String {
    bytes.map_or_else(|| "unknown".into(), size)
}

/// `+1.0 GiB`, `−20 MiB`.
pub fn change(bytes: i64) -> String {
    format!("{}{}", if bytes < 0 { '−' } else { '+' }, size(bytes.unsigned_abs()))
}

/// `45 s`, `12 min`, `3 h`, `2 d`: the largest unit that is reached.
pub fn duration(seconds: f64) -> String {
    match seconds.max(0.0) as u64 {
        s @ ..60 => format!("{s} s"),
        s @ ..3600 => format!("{} min", s / 60),
        s @ ..172_800 => format!("{} h", s / 3600),
        s => format!("{} d", s / 86_400),
    }
}

/// `40 seconds`, `25 minutes`, `3 hours`: a length of time in a sentence.
pub fn span(seconds: f64) -> String {
    let units = [(172_800.0, 86_400.0, "day"), (7200.0, 3600.0, "hour"), (120.0, 60.0, "minute")];
    let (_, length, unit) = units.into_iter().find(|unit| seconds >= unit.0).unwrap_or((0.0, 1.0, "second"));
    count((seconds / length).round() as usize, unit)
}

/// `250 µs`, `1.25 s`: a moment in a trace, as exactly as `step` seconds call for.
pub fn instant(seconds: f64, step: f64) -> String {
    let (scale, unit) =
        [(1e6, "µs"), (1e3, "ms")].into_iter().find(|unit| seconds * unit.0 < 1000.0).unwrap_or((1.0, "s"));
    let decimals = (-(step * scale).log10() - 1e-9).ceil().clamp(0.0, 6.0) as usize;
    if seconds == 0.0 { "0".into() } else { format!("{:.decimals$} {unit}", seconds * scale) }
}

/// `1 tensor`, `3 tensors`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Cuts `text` to `limit` characters, and marks the cut.
pub fn clip(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

/// Spells out control characters, so that a process's or a variable's name cannot drive a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().collect() } else { String::from(c) }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_keep_three_figures_or_so() {
        let seen = [0, 1023, 1024, 1536, (1 << 20) - 1, 512 << 20, 1 << 30, 13_314_398_618].map(size);
        assert_eq!(seen, ["0 B", "1023 B", "1 KiB", "1.5 KiB", "1 MiB", "512 MiB", "1.0 GiB", "12.4 GiB"]);
        assert_eq!(maybe_size(None), "unknown");
    }

    #[test]
    fn instants_are_as_exact_as_their_step() {
        assert_eq!(
            [instant(1.25, 0.05), instant(0.25, 0.05), instant(12.000_04, 2e-5)],
            ["1.25 s", "250 ms", "12.00004 s"]
        );
    }

    #[test]
    fn escapes_stay_text() {
        assert_eq!(printable("a\x1b[2J\né"), "a\\u{1b}[2J\\né");
        assert_eq!(clip("ééé", 2), "éé…");
    }
}
