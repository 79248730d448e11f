//! Seeded properties of the snapshot reader and its replay, on real files.

use std::{fs::File, io::Read};

use vramscope_analysis::{
    ledger::segments::AllocatorRules,
    report::snapshot_report,
    snapshot::{self, Trace, pickle::Fault},
};
use vramscope_protocol::map::Segment;

fn sample(name: &str) -> Vec<u8> {
    let path = format!("{}/../../tests/snapshots/{name}.pickle.gz", env!("CARGO_MANIFEST_DIR"));
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(File::open(path).unwrap()).read_to_end(&mut bytes).unwrap();
    bytes
}

fn figures_of(segments: &[Segment]) -> [u64; 3] {
    let figures: [fn(&Segment) -> u64; 3] =
        [Segment::live_bytes, |one| one.returnable_bytes(|_| false), Segment::stranded_bytes];
    figures.map(|figure| segments.iter().map(figure).sum())
}

const TRACED: [&str; 5] = ["gpt2", "gpt2-expandable", "resnet-leak", "fragmented-oom", "graphs-streams"];

#[test]
fn the_map_at_any_event_adds_up_to_the_timeline() {
    let mut random = fastrand::Rng::with_seed(1);
    for name in TRACED {
        let trace = Trace::all(snapshot::read(&*sample(name)).unwrap()).remove(0);
        for event in std::iter::repeat_with(|| random.u32(..=trace.event_count())).take(60) {
            let moment = trace.moment(event);
            assert_eq!(figures_of(&moment.segments).map(Some), moment.figures.rows()[..3], "{name} {event}");
            let by_line: u64 = moment.lines.iter().map(|line| line.size_bytes).sum();
            assert!(moment.lines.is_empty() || Some(by_line) == moment.figures.in_use_bytes);
        }
    }
}

#[test]
fn a_trace_that_has_wrapped_anywhere_gives_the_same_figures_for_what_is_left() {
    let mut random = fastrand::Rng::with_seed(2);
    for name in TRACED {
        let bytes = sample(name);
        let whole = Trace::all(snapshot::read(&*bytes).unwrap()).remove(0);
        for lost in std::iter::repeat_with(|| random.u32(..whole.event_count())).take(3) {
            let mut snapshot = snapshot::read(&*bytes).unwrap();
            snapshot.devices[0].steps.drain(..lost as usize);
            let rest = Trace::all(snapshot).remove(0);
            // At first a block may be between its two kinds of free.
            for event in 1..=rest.event_count() {
                assert_eq!(rest.figures(event).rows(), whole.figures(lost + event).rows(), "{name} {lost} {event}");
            }
        }
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused_as_cut() {
    let bytes = sample("graphs-streams");
    for length in 1..bytes.len() {
        assert!(matches!(snapshot::read(&bytes[..length]), Err(Fault::Truncated(_))), "{length}");
    }
}

#[test]
fn a_file_with_any_bytes_changed_is_refused_or_adds_up() {
    let mut random = fastrand::Rng::with_seed(3);
    let whole = sample("graphs-streams");
    let mut read = 0;
    for _ in 0..5000 {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..4) {
            bytes[random.usize(..whole.len())] = random.u8(..);
        }
        let Ok(snapshot) = snapshot::read(&*bytes) else { continue };
        read += 1;
        // Its figures are then the trace's alone, which may not agree with itself.
        let has_segments = !snapshot.notes.iter().any(|note| note.contains("no segments"));
        for device in snapshot_report(String::new(), &Trace::all(snapshot), Vec::new()).devices {
            let figures = [device.in_use_bytes, device.cached_bytes, device.stranded_bytes];
            assert!(!has_segments || figures_of(&device.segments).map(Some) == figures, "{figures:?}");
            assert!(Some(device.peak_bytes) >= device.in_use_bytes);
        }
    }
    assert!((500..4500).contains(&read), "{read}");
}
