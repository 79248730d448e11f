use vramscope_analysis::ledger::join_ledger;
use vramscope_protocol::{
    MIB,
    process::Process,
    process_id::ProcessId,
    timeline::{Point, Subject},
};

use super::{
    History,
    points::TIERS,
    write::{Batch, Writer},
};

const DAY: f64 = 86_400.0;
const PEAK: u64 = 99_000 * MIB;

/// Writes `days` up to `end`, in which every figure changes all the time. Each moment gets three points for each step
/// of the finest tier that will still have it at the end, which is all that a tier keeps of any number.
fn fill(history: &History, limit: u64, (devices, processes): (u32, u32), days: f64, end: f64) {
    let mut writer = Writer::open(history, limit).unwrap();
    let process = |pid: u32| {
        let memory = vec![join_ledger(pid % devices, "GPU-0", Some(MIB), None)];
        Process { id: ProcessId { pid, start: 1 }, pid, name: format!("job-{pid}.py"), memory, ..Process::default() }
    };
    let processes: Vec<_> = (1..=processes).map(process).collect();
    let own =
        |one: &Process| [Some(one.memory[0].device), None].map(|device| Subject { process: Some(one.id), device });
    let whole = (0..devices).map(|device| Subject { process: None, device: Some(device) });
    let subjects: Vec<_> = whole.chain(processes.iter().flat_map(own)).collect();
    let (start, mut count) = (end - days * DAY, 0_u64);
    let mut time = start;
    while time < end {
        let step = TIERS.iter().find(|tier| end - time <= tier.1 * 1.05).unwrap().0;
        let until = (time + (4.0 * step).clamp(20.0, 3600.0)).min(end);
        let times: Vec<f64> = (0..).map(|at| time + f64::from(at) * step / 3.0).take_while(|at| *at < until).collect();
        let mut point = |subject: &Subject, at: f64| {
            count += 1;
            let bytes = if at == start {
                PEAK
            } else {
                [9000, 70_000, 40_000][(3.0 * at / step) as usize % 3] * MIB + count % 999 * MIB
            };
            let row = Some(bytes / 5).filter(|_| subject.process.is_some() && subject.device.is_some());
            let in_use_bytes = row;
            let cached_bytes = row;
            let stranded_bytes = row;
            let unclaimed_bytes = row;
            let context_bytes = row;
            Point {
                time: at,
                total_bytes: Some(bytes),
                in_use_bytes,
                cached_bytes,
                stranded_bytes,
                swapped_bytes: row,
                unclaimed_bytes,
                context_bytes,
            }
        };
        let points =
            subjects.iter().map(|subject| (*subject, times.iter().map(|at| point(subject, *at)).collect())).collect();
        writer.write(&Batch { time: until, points, processes: processes.clone(), ..Batch::default() }).unwrap();
        time = until;
    }
}

const END: f64 = 1_800_000_000.0;

#[test]
fn every_view_from_a_minute_to_a_month_is_whole_and_bounded_and_keeps_the_peak() {
    let folder = tempfile::tempdir().unwrap();
    let history = History::new(Some(folder.path()));
    fill(&history, 500 * MIB, (1, 1), 31.0, END);
    for (span, ago) in
        [(60.0, 0.0), (3600.0, 0.0), (DAY, 0.0), (3600.0, 3.0 * DAY), (7.0 * DAY, 0.0), (31.0 * DAY, 0.0)]
    {
        let (since, until) = (END - ago - span, END - ago);
        let points = history.timelines(None, since, until).unwrap().remove(0).points.0;
        assert!((30..=1504).contains(&points.len()), "{span}: {}", points.len());
        assert!(points[0].time <= since && points.is_sorted_by(|a, b| a.time < b.time));
        assert!(points.windows(2).all(|pair| pair[1].time - pair[0].time <= span / 10.0), "{span}");
        assert!(until - points[points.len() - 1].time <= span / 10.0);
        assert_eq!(points.iter().any(|point| point.height() == PEAK), span == 31.0 * DAY);
    }
}

#[test]
fn the_oldest_goes_to_keep_the_limit() {
    let folder = tempfile::tempdir().unwrap();
    let history = History::new(Some(folder.path()));
    fill(&history, MIB, (1, 8), 40.0, END);
    history.connect().unwrap().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    assert!(history.path().metadata().unwrap().len() <= MIB);
    let points = history.timelines(None, 0.0, END).unwrap().remove(0).points.0;
    assert!((END - 39.0 * DAY..END - 3600.0).contains(&points[0].time), "{}", END - points[0].time);
    assert!(history.timelines(None, END - 60.0, END).unwrap()[0].points.0.len() > 3);
}

#[test]
fn a_clock_that_jumps_a_year_ahead_and_back_loses_no_hours() {
    let folder = tempfile::tempdir().unwrap();
    let history = History::new(Some(folder.path()));
    for end in [END, END + 365.0 * DAY, END + 1.0 * DAY] {
        fill(&history, 500 * MIB, (1, 0), 0.2, end);
    }
    for end in [END, END + DAY] {
        assert!(history.timelines(None, end - 0.2 * DAY, end).unwrap()[0].points.0.len() >= 12);
    }
}

#[test]
#[ignore = "it makes the history benchmark's input, in VRAMSCOPE_DATA_DIR"]
fn a_month_of_8_gpus_and_100_processes() {
    assert!(std::env::var_os("VRAMSCOPE_DATA_DIR").is_some());
    // No limit, so that the size is what the tiers alone leave.
    fill(&History::new(None), u64::MAX, (8, 100), 31.0, vramscope_system::now().floor());
}
