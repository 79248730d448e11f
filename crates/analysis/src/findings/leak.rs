//! Memory that grows steadily. `trend` tells when that is so.

use vramscope_protocol::{
    advice::{Tip, View},
    finding::{Finding, FindingKind},
    ledger::{Ledger, Row},
    text::{size, span},
};

use super::Definition;
use crate::advice::advice_of;

pub const DEFINITION: Definition =
    Definition { title: |_| "Leak", line_intro: "The memory is allocated", detect: None };

pub const LEAK_ADVICE: &str =
    "Something keeps what each step allocates, such as a list of outputs or a loss that is not detached.";

/// The language of a program that has no Python.
#[derive(Clone, Copy, PartialEq)]
pub enum Language {
    Cpp,
    Fortran,
    Julia,
}

/// What takes the place of the advice on memory in use, which speaks of Python.
pub fn advice_in(language: Language) -> &'static str {
    match language {
        Language::Cpp => {
            "Something keeps what each step allocates: a `new` with no `delete`, a container that only grows, or a \
             tensor that keeps its graph because `torch::NoGradGuard` is missing. `vramscope run --stacks` shows the \
             line, in a libtorch program built with -g."
        }
        Language::Fortran => {
            "A tensor that each step creates is never deleted. Call `torch_delete` on it, and `deallocate` a pointer \
             to it, because a tensor that only goes out of scope is not finalized. `vramscope run --stacks` shows \
             the line, in a program built with -g."
        }
        Language::Julia => {
            "Something keeps each step's arrays, or the garbage collector has not run. Call `CUDA.unsafe_free!` on \
             an array when you no longer need it, and look for a vector of results that only grows."
        }
    }
}

/// A leak in `row` of that ledger, on a device that has `free_bytes` left.
pub fn leak_finding(ledger: &Ledger, row: Option<Row>, bytes_per_second: f64, free_bytes: Option<u64>) -> Finding {
    let subject = match row {
        Some(Row::InUse) => "Memory in use",
        Some(Row::Context) => "The context",
        Some(_) => "Memory outside allocators",
        None => "The process's memory",
    };
    let advice = match row {
        Some(Row::InUse) => advice_of([
            Tip::say(LEAK_ADVICE),
            Tip::show(View::Growth, "shows which holder grows. Record stacks to see the line."),
        ]),
        Some(Row::Context) => {
            "Look for kernels, graphs, streams or library handles that each step creates again.".into()
        }
        Some(_) => {
            "No known library owns this memory. Look for a cudaMalloc, a handle or a plan that is never freed.".into()
        }
        None => {
            "Without a probe, a steadily growing cache looks the same as a leak. Start the program with `vramscope \
             run` to find out."
                .into()
        }
    };
    let available = free_bytes.map(|free| free + ledger.cached_bytes.unwrap_or(0));
    let full_in_seconds = available.map(|available| (available as f64 / bytes_per_second) as u64);
    let outlook =
        full_in_seconds.map_or(String::new(), |left| format!("; the GPU will be full in {}", span(left as f64)));
    let growth = (60.0 * bytes_per_second) as u64;
    Finding {
        kind: FindingKind::Leak,
        device: Some(ledger.device),
        uuid: Some(ledger.uuid.clone()),
        summary: format!("{subject} grows {} a minute{outlook}.", size(growth)),
        advice,
        growth_per_minute_bytes: Some(growth),
        full_in_seconds,
        row,
        ..Finding::default()
    }
}
