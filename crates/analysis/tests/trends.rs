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
        trend.observe(time, &ledger, has_probe, None).is_some()
    };
    let raised: Vec<u32> = (0..(10.0 * run[run.len() - 1].0) as u32).filter(is_raised).collect();
    Some((raised.first()? / 10, raised.last()? / 10))
}

#[test]
fn recorded_runs_get_the_alarms_that_the_docs_list() {
    let file = flate2::read::GzDecoder::new(&include_bytes!("trends.json.gz")[..]);
    let runs: BTreeMap<String, Vec<Sample>> = serde_json::from_reader(file).unwrap();
    let cell = |alarm: Option<(u32, u32)>| alarm.map_or("None".into(), |(first, last)| format!("{first} to {last} s"));
    let row = |(name, run): (&String, &Vec<Sample>)| {
        format!("| {name} | {} | {} |\n", cell(alarm(run, true)), cell(alarm(run, false)))
    };
    let table: String = runs.iter().map(row).collect();
    assert!(include_str!("../../../docs/findings.md").contains(&table), "docs/findings.md should have:\n{table}");
}
