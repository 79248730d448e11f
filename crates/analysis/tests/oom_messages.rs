//! The reader of out-of-memory messages, on random figures that are pasted in random ways.

use vramscope_analysis::findings::oom::{Figures, message};
use vramscope_protocol::MIB;

/// Quarters of a GiB, and less than one in MiB, are what two decimals print exactly.
fn printed(bytes: u64) -> String {
    match bytes / MIB {
        mib @ ..1024 => format!("{mib}.00 MiB"),
        mib => format!("{:.2} GiB", mib as f64 / 1024.0),
    }
}

fn key_figures(figures: &Figures) -> [Option<u64>; 5] {
    [figures.requested, figures.capacity, figures.free, figures.in_use, figures.reserved]
}

/// A message in PyTorch's old or new wording, and its `key_figures`.
fn random_message(random: &mut fastrand::Rng) -> (String, [Option<u64>; 5]) {
    let [requested, free, in_use, spare] = [(); 4].map(|()| random.u64(1..80) * 256 * MIB);
    let capacity = free + in_use + spare + 512 * MIB;
    let figures = [requested, capacity, free, in_use, in_use + spare];
    let [requested, capacity, free, in_use, reserved] = figures.map(printed);
    let details = if random.bool() {
        format!(
            "(GPU 0; {capacity} total capacity; {in_use} already allocated; {free} free; {reserved} reserved in total by PyTorch)"
        )
    } else {
        format!(
            "GPU 0 has a total capacity of {capacity} of which {free} is free. Of the allocated memory {in_use} is \
             allocated by PyTorch, and {} is reserved by PyTorch but unallocated.",
            printed(spare)
        )
    };
    (format!("RuntimeError: CUDA out of memory. Tried to allocate {requested} {details}"), figures.map(Some))
}

#[test]
fn wrapping_prefixes_colours_case_and_line_ends_change_no_figure() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let (text, expected) = random_message(&mut random);
        let text = if random.bool() { text.to_uppercase() } else { text };
        let prefix = random
            .choice(["", "[rank3]: ", "2026-01-02 03:04:05 ERROR ", "(worker pid=12) ", "> ", "\x1b[31m"])
            .unwrap();
        let end = random.choice(["\n", "\r\n", "\r", "\\n"]).unwrap();
        let lines = text.as_bytes().chunks(random.usize(40..200));
        let pasted: String = lines.map(|line| format!("{prefix}{}{end}", String::from_utf8_lossy(line))).collect();
        assert_eq!(key_figures(&message::figures(&pasted).unwrap()), expected, "{pasted:?}");
    }
}

#[test]
fn a_paste_that_is_cut_anywhere_gives_each_figure_right_or_not_at_all() {
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..10 {
        let (text, expected) = random_message(&mut random);
        for length in 0..text.len() {
            let Some(figures) = message::figures(&text[..length]) else { continue };
            let is_right = |(found, expected): (Option<u64>, Option<u64>)| found.is_none() || found == expected;
            assert!(key_figures(&figures).into_iter().zip(expected).all(is_right), "{}", &text[..length]);
        }
    }
}

#[test]
fn a_garbled_paste_is_judged_or_refused_as_invalid() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..1000 {
        let mut text = random_message(&mut random).0;
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..text.len());
            let noise = random.choice(["99999999999999999999", "é", "\n", ".", ",", "EiB", "\x1b[", ":"]).unwrap();
            if text.is_char_boundary(at) {
                text.insert_str(at, noise);
            }
        }
        match message::explain(&text) {
            Ok(finding) => assert!(finding.cause.is_some() && !finding.advice.text.is_empty(), "{text:?}"),
            Err(problem) => assert_eq!(problem.status, 400, "{text:?}"),
        }
    }
}
