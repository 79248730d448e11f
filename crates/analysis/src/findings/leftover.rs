//! A forked worker that keeps the memory of a process which has ended. The host finds these in /proc.

use vramscope_protocol::finding::{Finding, FindingKind};

use super::Definition;

pub const DEFINITION: Definition =
    Definition { title: |_| "A leftover worker", line_intro: "The memory was requested", detect: None };

pub fn leftover_finding() -> Finding {
    Finding {
        kind: FindingKind::Leftover,
        summary: "This worker was forked from a process that has ended, and keeps that process's GPU memory, which \
                  appears as \"No visible process\"."
            .into(),
        advice:
            "The memory is freed when the last such worker has ended. `kill` ends a worker, whose work is then lost."
                .into(),
        ..Finding::default()
    }
}
