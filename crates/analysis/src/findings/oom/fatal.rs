//! Tells the error that ended a program from those that it caught. The text is as `paste::squeeze` leaves it.

use super::Figures;

pub const TRACEBACK: &str = "traceback(mostrecentcalllast)";
/// Python prints these between the tracebacks of one failure.
const CHAINED: [&str; 2] = ["anotherexceptionoccurred:", "ofthefollowingexception:"];
/// What a program prints when it goes on after an error.
const WENT_ON: [&str; 10] =
    ["retrying", "retrywith", "willretry", "caught", "skipping", "reducingbatch", "recover", "loss=", "loss:", "epoch"];
/// How much text before a message is its own line.
const LEAD_BYTES: usize = 100;

/// The last traceback, with those that it was raised from.
fn last_failure(text: &str) -> Option<&str> {
    let mut starts = text.rmatch_indices(TRACEBACK).map(|(at, _)| at);
    starts.find(|at| !CHAINED.iter().any(|link| text[..*at].ends_with(link))).map(|at| &text[at..])
}

/// How unlikely it is that this rank died of its last message.
fn doubt(text: &str, has_traceback: bool) -> (bool, bool, bool) {
    let at =
        ["outofmemory", "out_of_memory", "exhausted"].iter().filter_map(|word| text.rfind(word)).max().unwrap_or(0);
    // A traceback quotes code, in which any word may be.
    let from = if has_traceback { at } else { at.saturating_sub(LEAD_BYTES) };
    let is_raised = text[at.saturating_sub(LEAD_BYTES)..].contains("error:");
    (WENT_ON.iter().any(|word| text[from..].contains(word)), !has_traceback, !is_raised)
}

/// Of ranks that are alike in all else it takes the first, which brought the others down.
pub fn choose(ranks: &[String], read: impl Fn(&str) -> Option<Figures>) -> Option<Figures> {
    let judged = |text: &String| {
        let raised = last_failure(text).and_then(&read);
        let has_traceback = raised.is_some();
        // JAX and TensorFlow log their figures above the traceback, and other programs log the same error there.
        let is_same = |whole: &Figures, raised: &Figures| {
            matches!(raised.library.as_deref(), Some("jax" | "tensorflow")) && raised.library == whole.library
                || whole.known.is_some()
                    && raised.requested.is_none()
                    && (whole.requested.is_none() || raised.library.is_none())
                || raised.requested.is_some() && raised.requested == whole.requested
        };
        let figures = match (read(text)?, raised) {
            (whole, Some(raised)) if !is_same(&whole, &raised) => raised,
            (whole, _) => whole,
        };
        Some((
            (
                !figures.is_gpu_memory(),
                doubt(text, has_traceback),
                figures.requested.is_none(),
                figures.in_use.is_none(),
            ),
            figures,
        ))
    };
    ranks.iter().filter_map(judged).min_by_key(|(doubt, _)| *doubt).map(|(_, figures)| figures)
}
