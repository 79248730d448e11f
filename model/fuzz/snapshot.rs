//! Any bytes at all are refused, or are reported and drawn, with no panic.
#![no_main]

use vramscope_model::{print, report::Report, snapshot, snapshot::Trace};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(snapshot) = snapshot::read(bytes) else { return };
    let traces = Trace::all(snapshot);
    let report = Report::of_snapshot(String::new(), &traces, Vec::new());
    std::hint::black_box((print::report::lines(&report), print::report::page(&report)));
    for segment in traces.iter().flat_map(|trace| trace.moment(trace.event_count() / 2).segments) {
        assert_eq!(segment.spans().iter().map(|span| span.1).sum::<u64>(), segment.size_bytes);
    }
});
