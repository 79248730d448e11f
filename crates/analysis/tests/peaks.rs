//! Steps that were recorded on a GPU, each with the peaks that its changes really gave there.

use std::{collections::BTreeMap, fs::File};

use flate2::read::GzDecoder;
use serde::Deserialize;
use vramscope_analysis::peaks::{Room, describe, failure::smallest_change, log::Log, read_step};
use vramscope_protocol::peak::Change;

#[derive(Deserialize)]
struct Trial {
    peak_bytes: u64,
    /// By the title of the what-if.
    changes: BTreeMap<String, u64>,
    log: Log,
}

#[test]
fn each_prediction_is_near_what_the_change_gave() {
    let (mut misses, mut compared) = (Vec::new(), 0);
    let files = std::fs::read_dir("../../tests/steps").unwrap().map(|entry| entry.unwrap().path());
    for path in files.filter(|path| path.extension().is_some_and(|ending| ending == "gz")) {
        let trial: Trial =
            serde_json::from_reader(std::io::BufReader::new(GzDecoder::new(File::open(&path).unwrap()))).unwrap();

        let peak = describe(&read_step(&trial.log, None, None).unwrap(), None);
        assert!(peak.peak_bytes.abs_diff(trial.peak_bytes) <= trial.peak_bytes / 100, "{path:?}");
        for (title, real) in trial.changes {
            let one = peak.what_if.iter().find(|one| one.title.starts_with(&title)).expect(&title);
            let margin = real * if one.change == Change::Batch { 3 } else { 10 } / 100;
            let (low, high) =
                (one.low_bytes.unwrap_or(one.peak_bytes - margin), one.high_bytes.unwrap_or(one.peak_bytes + margin));
            misses.extend(
                (!(low..=high).contains(&real)).then(|| format!("{path:?}, {title}: {real} for {}", one.peak_bytes)),
            );
            compared += 1;
        }
    }
    assert_eq!(misses, [""; 0]);
    assert!(compared > 50);
}

#[test]
fn a_first_step_that_fails_at_its_logits_gets_the_change_that_fits() {
    let file = GzDecoder::new(File::open("../../tests/steps/gpt-2.json.gz").unwrap());
    let trial: Trial = serde_json::from_reader(std::io::BufReader::new(file)).unwrap();
    let step = read_step(&trial.log, None, None).unwrap();
    // A batch of 16 has its weights, cuBLAS's workspaces and four times the layers' activations, but no state yet.
    let (in_use, logits) = ((475 + 64 + 4 * 2222) << 20, (16 * 512 * 50257 * 4_u64).next_multiple_of(2 << 20));
    let told = |in_use, gib: u64| {
        smallest_change(
            &step,
            in_use,
            0,
            logits,
            Room { limit_bytes: gib << 30, fragments: true, large_segment_bytes: 20 << 20 },
        )
    };
    assert!(told(in_use, 12).contains("Accumulating 2 batches of 8 would have fitted"), "{}", told(in_use, 12));
    assert!(told(in_use, 12).contains("a batch of 16"));
    assert!(told(in_use, 2).contains("No single change"));
    assert!(told(in_use / 100, 10).contains("differs from the recorded step"));
}
