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

/// A figure that can leak.
#[derive(Clone, Copy)]
pub enum Series {
    Row(Row),
    /// Unclaimed memory and the context together. Only a scan tells them apart, and scans may be many seconds apart. So
    /// a steady leak makes its row move in jumps, and only the sum rise steadily.
    OutsideLibraries,
    /// Of a process that has no probe.
    Total,
}

/// A leak in one series of that ledger, on a device that has `free_bytes` left.
pub fn leak_finding(ledger: &Ledger, series: Series, bytes_per_second: f64, free_bytes: Option<u64>) -> Finding {
    let subject = match series {
        Series::Row(Row::InUse) => "Memory in use",
        Series::Row(Row::Context) => "The context",
        Series::Row(_) => "Memory outside allocators",
        Series::OutsideLibraries => "Memory that no library reports",
        Series::Total => "The process's memory",
    };
    let advice = match series {
        Series::Row(Row::InUse) => advice_of([
            Tip::say(LEAK_ADVICE),
            Tip::show(View::Growth, "shows which holder grows. Record stacks to see the line."),
        ]),
        Series::Row(Row::Context) => {
            "Look for kernels, graphs, streams or library handles that each step creates again.".into()
        }
        Series::Row(_) => {
            "No known library owns this memory. Look for a cudaMalloc, a handle or a plan that is never freed.".into()
        }
        Series::OutsideLibraries => {
            "The new memory is either in the context or outside allocators. The probe's next scan will tell which."
                .into()
        }
        Series::Total => {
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
        row: if let Series::Row(row) = series { Some(row) } else { None },
        ..Finding::default()
    }
}
