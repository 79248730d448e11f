//! What PyTorch and cuDNN may decide differently at another size, which no recording can show.
//!
//! A prediction that such a choice could move becomes a range. If the range would be wide, there is no prediction.

use vramscope_protocol::peak::{Category, Change, WhatIf};

use super::{
    changes::Prediction,
    step::{Choice, RecordedStep},
};

/// A prediction is a range if its ends differ by one part in so many.
const RANGE_SHARE: u64 = 25;
/// A range that is wider than one part in so many is not given.
const MAX_RANGE_SHARE: u64 = 10;
/// Winograd's algorithm keeps transforms of a convolution's weights. Workspaces of 8 to 12 times their size were measured.
const MAX_WEIGHT_COPIES: u64 = 12;
/// A recurrent layer's workspace grows more slowly for long sequences. A quarter of its growth was measured to be missing.
const MISSING_GROWTH_SHARE: u64 = 3;

/// From so many samples on, PyTorch gives every convolution on the CPU to oneDNN.
const ONEDNN_SAMPLES: u64 = 16;

/// The prediction's figure, or `None` if the libraries' choices decide too much of the peak.
pub fn allow_for(step: &RecordedStep, prediction: Prediction) -> Option<WhatIf> {
    let Prediction { words, spans, .. } = &prediction;
    if !words.change.is_of_size() && words.change != Change::Accumulation {
        return Some(prediction.figure());
    }
    let (mut least, mut most) = (spans.clone(), spans.clone());
    for choice in &step.choices {
        match *choice {
            Choice::Convolution { last, is_workspace, weight_bytes } => {
                let (born, usual) = (spans.all[last].born, if is_workspace { spans.all[last].size } else { 0 });
                most.add((MAX_WEIGHT_COPIES * weight_bytes).saturating_sub(usual), born, born + 1, Category::Temporary);
            }
            Choice::RecurrentWorkspace(at) if words.change == Change::Length => {
                least.all[at].size -= spans.all[at].size.saturating_sub(step.blocks[at].size) / MISSING_GROWTH_SHARE;
            }
            Choice::ThreadBuffers(at) => most.all[at].size = spans.all[at].size.max(step.blocks[at].size),
            Choice::Pointwise { last, samples, tensor_bytes } => {
                let factor = words.batch.zip(step.batch_size()).map_or(1.0, |(new, own)| new as f64 / own as f64);
                let (born, bytes) = (spans.all[last].born, (factor * tensor_bytes as f64) as u64);
                if samples < ONEDNN_SAMPLES && factor * samples as f64 >= ONEDNN_SAMPLES as f64 {
                    most.add(bytes, born, born + 1, Category::Temporary);
                }
            }
            Choice::Copy(at) if words.batch == Some(1) => least.all[at].size = 0,
            Choice::RecurrentWorkspace(_) | Choice::Copy(_) => {}
        }
    }
    let (high, width) = (most.peak_bytes(), most.peak_bytes() - least.peak_bytes());
    if width <= high / RANGE_SHARE {
        return Some(prediction.figure());
    }
    // cuDNN seldom changes its algorithm, so that possibility moves the range's end and not the figure.
    let usual = Prediction { least: Some(least), ..prediction }.figure();
    (width <= high / MAX_RANGE_SHARE).then(|| WhatIf { high_bytes: usual.high_bytes.max(Some(high)), ..usual })
}
