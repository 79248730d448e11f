//! Replays the ledgers of real runs, which tests/gpu/record_trends.py recorded on an H200.

use std::collections::BTreeMap;

use vramscope_analysis::findings::trend::Trend;
use vramscope_protocol::ledger::Ledger;

/// Seconds, and then the total, in use, unclaimed and the context.
type Sample = (f64, Option<u64>, Option<u64>, Option<u64>, Option<u64>);

/// The first and the last second at which there was an alarm.
fn alarm(run: &[Sample], has_probe: bool) -> Option<(u32, u32)> {
    let mut trend = Trend::default();
    let is_raised = |tick: &u32| {
        let time = f64::from(*tick) / 10.0;
        let (_, total_bytes, in_use_bytes, unclaimed_bytes, context_bytes) =
            run[run.partition_point(|s| s.0 <= time) - 1];
        let bare = Ledger { total_bytes, ..Ledger::default() };
        let ledger = if has_probe { Ledger { in_use_bytes, unclaimed_bytes, context_bytes, ..bare } } else { bare };
        trend.observe(time, &ledger, has_probe.then_some(u64::from(*tick)), None).is_some()
    };
    let raised: Vec<u32> = (0..(10.0 * run[run.len() - 1].0) as u32).filter(is_raised).collect();
    Some((raised.first()? / 10, raised.last()? / 10))
}

#[test]
fn every_leak_is_found_and_false_alarms_are_withdrawn() {
    let file = flate2::read::GzDecoder::new(&include_bytes!("trends.json.gz")[..]);
    let runs: BTreeMap<String, Vec<Sample>> = serde_json::from_reader(file).unwrap();
    let alarms: Vec<_> = runs.iter().map(|(name, run)| (name.as_str(), alarm(run, true), alarm(run, false))).collect();
    // With a probe, and without one.
    let expected = [
        ("leak: a bare cudaMalloc", Some((20, 119)), Some((24, 119))),
        ("leak: a copy for each epoch", Some((80, 119)), Some((88, 119))),
        ("leak: a slow one", Some((22, 119)), Some((24, 119))),
        ("leak: a summed loss", Some((20, 119)), Some((24, 119))),
        ("leak: outputs kept in a list", Some((20, 119)), Some((24, 119))),
        ("leak: under batches of any length", Some((22, 119)), Some((32, 119))),
        ("sound: a buffer that fills for 45 s", Some((20, 53)), Some((24, 55))),
        ("sound: a cache that grows with the batches", None, Some((22, 71))),
        ("sound: a saw-tooth of 40 s", Some((20, 40)), Some((24, 47))),
        ("sound: a saw-tooth of 8 s", None, None),
        ("sound: a single step up", None, None),
        ("sound: batches of any length", None, None),
        ("sound: evaluation and empty_cache", None, None),
        ("sound: steady training", None, None),
        ("sound: warm-up, as layers load", None, None),
    ];
    assert_eq!(alarms, expected);
}
