//! Memory that grows steadily. `trend` tells when that is so.

use vramscope_protocol::{
    finding::{Finding, FindingKind},
    ledger::{Ledger, Row},
    text::{size, span},
};

use super::Definition;

pub const DEFINITION: Definition = Definition { title: |_| "Leak", line_intro: "It is allocated", detect: None };

pub const LEAK_ADVICE: &str =
    "Something keeps what each step allocates, such as a list of outputs or a loss that is not detached.";

/// A leak in `row` of that ledger, on a device that has `free_bytes` left.
pub fn leak_finding(ledger: &Ledger, row: Option<Row>, bytes_per_second: f64, free_bytes: Option<u64>) -> Finding {
    let subject = match row {
        Some(Row::InUse) => "Memory in use",
        Some(Row::Context) => "The context",
        Some(_) => "Unclaimed memory",
        None => "Its memory",
    };
    let advice = match row {
        Some(Row::InUse) => &format!(
            "{LEAK_ADVICE} `vramscope holders PID --growth 5s` shows which holder grows, and recording stacks names the line."
        ),
        Some(Row::Context) => "Look for kernels, graphs, streams or library handles that each step makes anew.",
        Some(_) => "No known library owns it. Look for a cudaMalloc, a handle or a plan that is never freed.",
        None => "Without a probe, a cache that grows steadily looks the same. Start it with `vramscope run` to tell.",
    };
    let available = free_bytes.map(|free| free + ledger.cached_bytes.unwrap_or(0));
    let full_in_seconds = available.map(|available| (available as f64 / bytes_per_second) as u64);
    let outlook = full_in_seconds.map_or(String::new(), |left| format!("; the GPU is full in {}", span(left as f64)));
    let growth = (60.0 * bytes_per_second) as u64;
    Finding {
        kind: FindingKind::Leak,
        device: Some(ledger.device),
        uuid: Some(ledger.uuid.clone()),
        summary: format!("{subject} grows {} a minute{outlook}.", size(growth)),
        advice: advice.into(),
        growth_per_minute_bytes: Some(growth),
        full_in_seconds,
        row,
        ..Finding::default()
    }
}
