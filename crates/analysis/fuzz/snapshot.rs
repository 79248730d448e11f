//! Any bytes at all are refused, or are reported and drawn, with no panic.
#![no_main]

use vramscope_analysis::{
    ledger::segments::AllocatorRules,
    report::snapshot_report,
    snapshot::{self, Trace},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(snapshot) = snapshot::read(bytes) else { return };
    let traces = Trace::all(snapshot);
    let report = snapshot_report(String::new(), &traces, Vec::new());
    std::hint::black_box((vramscope_render::report::lines(&report), vramscope_render::report::page(&report)));
    for segment in traces.iter().flat_map(|trace| trace.moment(trace.event_count() / 2).segments) {
        assert_eq!(segment.spans().iter().map(|span| span.1).sum::<u64>(), segment.size_bytes);
    }
});
