//! Steps that were recorded on a GPU, each with the peaks that its changes really gave there.

use std::{collections::BTreeMap, fs::File, io::BufReader, path::Path};

use flate2::read::GzDecoder;
use serde::Deserialize;
use vramscope_analysis::peaks::{
    RecordedStep, Room, describe,
    failure::{FailedStep, smallest_change},
    log::{Form, Log},
    read_step,
};

/// CLIP has no sequence, and cuDNN's choice of workspace could decide the others.
const LEFT_OUT: [&str; 6] = [
    "clip: Sequence length of ",
    "resnet-50-evaluated: Batch of 8",
    "retinanet: Batch of 1",
    "retinanet: Batch of 2",
    "simclr: Batch of 128",
    "simclr: Batch of 256",
];

#[derive(Deserialize)]
struct Trial {
    batch: u64,
    peak_bytes: u64,
    /// By the title of the what-if.
    changes: BTreeMap<String, u64>,
    log: Log,
}

fn read(path: &Path) -> Trial {
    serde_json::from_reader(BufReader::new(GzDecoder::new(File::open(path).unwrap()))).unwrap()
}

#[test]
fn each_prediction_is_near_what_the_change_gave() {
    let (mut misses, mut left_out, mut compared) = (Vec::new(), Vec::new(), 0);
    let files = std::fs::read_dir("../../tests/steps").unwrap().map(|entry| entry.unwrap().path());
    for path in files.filter(|path| path.extension().is_some_and(|ending| ending == "gz")) {
        let trial = read(&path);
        let peak = describe(&read_step(&trial.log, None, Some(trial.batch)).unwrap(), None);
        assert!(peak.peak_bytes.abs_diff(trial.peak_bytes) <= trial.peak_bytes / 100, "{path:?}");
        for (title, real) in trial.changes {
            let name = format!("{}: {title}", path.file_name().unwrap().to_str().unwrap().trim_end_matches(".json.gz"));
            let Some(one) = peak.what_if.iter().find(|one| one.title.split(',').next() == Some(&title)) else {
                left_out.push(name);
                continue;
            };
            let margin = real * if one.change.is_of_size() { 5 } else { 10 } / 100;
            let (low, high) =
                (one.low_bytes.unwrap_or(one.peak_bytes - margin), one.high_bytes.unwrap_or(one.peak_bytes + margin));
            let is_near = !one.change.is_of_size() || one.peak_bytes.abs_diff(real) <= margin;
            misses.extend((!(is_near && (low..=high).contains(&real))).then_some(name));
            compared += 1;
        }
    }
    assert_eq!(misses, [""; 0]);
    assert!(left_out.iter().all(|name| LEFT_OUT.iter().any(|known| name.starts_with(known))), "{left_out:?}");
    assert!(compared > 200);
}

fn recorded(name: &str) -> RecordedStep {
    let trial = read(format!("../../tests/steps/{name}.json.gz").as_ref());
    read_step(&trial.log, None, Some(trial.batch)).unwrap()
}

#[test]
fn a_size_that_cudnn_could_decide_is_named_and_has_no_figure() {
    let notes = describe(&recorded("simclr"), None).notes;
    assert!(
        notes.iter().any(|note| note.starts_with("There is no figure for: batch of 128, batch of 256.")),
        "{notes:?}"
    );
}

fn room(gib: u64) -> Room {
    Room { limit_bytes: gib << 30, fragments: true, large_segment_bytes: 20 << 20 }
}

#[test]
fn the_largest_batch_allows_for_a_workspace_that_splits_a_large_block() {
    // On the GPU, a batch of 14,170 failed in 10 GiB, although its peak is lower.
    let largest = describe(&recorded("contrastive-loss"), Some(room(10))).largest_batch.unwrap();
    assert!((12_000..13_000).contains(&largest), "{largest}");
}

#[test]
fn the_largest_batch_is_below_one_that_failed() {
    let largest = describe(&recorded("recommender"), Some(room(10))).largest_batch.unwrap();
    assert!((200_000..241_979).contains(&largest), "{largest}");
}

#[test]
fn a_first_step_that_fails_at_its_logits_gets_the_change_that_fits() {
    let step = recorded("bert");
    // A batch of 32 has its weights, cuBLAS's workspaces and four times the layers' activations, but no state yet.
    let (in_use, logits) = ((419 + 64 + 4 * 1220) << 20, (32 * 256 * 30522 * 4_u64).next_multiple_of(2 << 20));
    let told = |in_use, gib: u64| smallest_change(&step, in_use, 0, logits, room(gib));
    assert!(told(in_use, 7).contains("Accumulating 2 batches of 16 would have fitted"), "{}", told(in_use, 7));
    assert!(told(in_use, 7).contains("a batch of 32"));
    assert!(told(in_use, 1).contains("No single change"));
    assert!(told(in_use / 100, 10).contains("differs from the recorded step"));
}

#[test]
fn a_step_that_fails_on_long_samples_gets_a_length_and_no_batch() {
    let step = FailedStep { weights_and_state: [1, 1, 1], recorded: Some((recorded("bert").into(), room(6))) };
    let input = |shape: &[u64]| Form { shape: shape.into(), dtype: "int64".into(), element_bytes: 8 };
    let told = |shape| format!("{:?}", step.change(5 << 30, 1 << 30, Some(&input(shape))));
    assert!(
        step.input_sentence(&input(&[8, 1024])).ends_with("[8, 1024], and in the recorded step it was int64[8, 256].")
    );
    // On the GPU, a length of 512 took 5.1 GiB, and 1,024 took 8.9.
    assert!(told(&[8, 1024]).contains("`max_length=5"), "{}", told(&[8, 1024]));
    assert!(told(&[16, 1024]).contains("`max_length=2"), "{}", told(&[16, 1024]));
    assert!(told(&[8, 300]).contains("differs from the recorded step"));
    assert!(told(&[8, 3, 224, 224]).contains("differs from the recorded step"));
}
