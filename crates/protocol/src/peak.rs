//! A step's peak: what it is made of, and what each change would make of it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Time, device::DeviceRef, lines::Line};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct PeakRequest {
    /// The step's batch size. By default it comes from the step's DataLoader or operators, if they show it.
    pub batch: Option<u64>,
    /// NVML's index, a UUID or "cpu". By default it is the GPU with the highest peak or, if none is in use, the CPU.
    #[schema(value_type = Option<serde_json::Value>)]
    pub device: Option<DeviceRef>,
    /// How long to wait for a whole step. By default 60, and at most 3,600.
    pub wait_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Forward,
    Backward,
    Optimizer,
    #[serde(other)]
    Unknown,
}

/// What memory in a step is for, in the order in which it is stacked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Category {
    Parameters,
    Optimizer,
    Gradients,
    Activations,
    Temporary,
    #[default]
    #[serde(other)]
    Other,
}

impl Category {
    pub const ALL: [Self; 6] =
        [Self::Parameters, Self::Optimizer, Self::Gradients, Self::Activations, Self::Temporary, Self::Other];
}

/// Bytes for each category, in their order.
pub type Amounts = [u64; 6];

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Parts {
    pub parameters_bytes: u64,
    pub gradients_bytes: u64,
    /// The optimizer's state.
    pub optimizer_bytes: u64,
    /// What the forward pass made.
    pub activations_bytes: u64,
    /// What the backward pass and the optimizer made, and do not keep.
    pub temporary_bytes: u64,
    /// What was there before the step, such as inputs, buffers and the last step's outputs.
    pub other_bytes: u64,
}

impl From<Amounts> for Parts {
    fn from(amounts: Amounts) -> Self {
        let [parameters_bytes, optimizer_bytes, gradients_bytes, activations_bytes, temporary_bytes, other_bytes] =
            amounts;
        Self { parameters_bytes, gradients_bytes, optimizer_bytes, activations_bytes, temporary_bytes, other_bytes }
    }
}

impl Parts {
    pub fn amounts(&self) -> Amounts {
        [
            self.parameters_bytes,
            self.optimizer_bytes,
            self.gradients_bytes,
            self.activations_bytes,
            self.temporary_bytes,
            self.other_bytes,
        ]
    }
}

/// A module's memory at the peak, with that of the modules inside it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ModulePart {
    /// `*` stands for the numbers of layers of one class, which are added up.
    pub path: String,
    pub size_bytes: u64,
    pub parts: Parts,
}

/// Tensors of one size, in similar modules.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct LargeTensor {
    /// The size of each tensor.
    pub size_bytes: u64,
    pub count: usize,
    pub category: Category,
    /// Null where no tensor of that size was seen in Python or in autograd's graph.
    pub shape: Option<Vec<u64>>,
    pub dtype: Option<String>,
    /// The shape is that of another tensor of its size.
    pub is_shape_inferred: bool,
    pub module: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Batch,
    Length,
    Accumulation,
    Autocast,
    Checkpointing,
    FusedOptimizer,
    EightBitOptimizer,
    NoGrad,
    ChunkedLoss,
    Sharding,
    #[default]
    #[serde(other)]
    Unknown,
}

impl Change {
    /// Whether only the input's size changes, and no code.
    pub fn is_of_size(self) -> bool {
        matches!(self, Self::Batch | Self::Length)
    }
}

/// The peak that is predicted after one change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct WhatIf {
    pub change: Change,
    pub title: String,
    /// For `batch` and `accumulation`: how many samples go through the model at once.
    pub batch: Option<u64>,
    /// For `length`.
    pub length: Option<u64>,
    /// For `sharding`.
    pub ranks: Option<u32>,
    /// For `checkpointing`: the paths of the modules.
    pub modules: Vec<String>,
    pub peak_bytes: u64,
    /// Set if the prediction is not exact. `peak_bytes` is then the middle of this range.
    pub low_bytes: Option<u64>,
    pub high_bytes: Option<u64>,
    /// The line to write.
    pub how: String,
    pub cost: String,
    #[schema(value_type = Vec<Vec<u64>>)]
    pub curve_bytes: Vec<Amounts>,
}

/// What showed the batch size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BatchSource {
    /// The request.
    Given,
    DataLoader,
    /// The model's own layers take that axis as their samples.
    Operators,
    #[serde(other)]
    Unknown,
}

/// The first tensor that the model was called with. Axes are counted from 0.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct ModelInput {
    pub shape: Vec<u64>,
    pub dtype: String,
    /// Set if it is the first of a list of tensors.
    pub list_length: Option<u64>,
    /// Null with a `batch_source` means that the list is the batch.
    pub batch_axis: Option<u32>,
    pub batch_source: Option<BatchSource>,
    pub sequence_axis: Option<u32>,
}

/// What XLA planned for one jitted function, on each of its devices.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct CompiledFunction {
    pub name: String,
    /// The next three, less the last.
    pub peak_bytes: u64,
    pub argument_bytes: u64,
    pub output_bytes: u64,
    pub temporary_bytes: u64,
    /// The outputs that reuse the memory of donated arguments.
    pub donated_bytes: u64,
}

/// A stretch of the step. Places in a step go from 0 to 1, in the order of its allocations, with more room for larger ones.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct PhaseSpan {
    pub phase: Phase,
    pub start: f64,
    pub end: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Peak {
    pub time: Time,
    /// NVML's index. Null is the CPU.
    pub device: Option<u32>,
    pub uuid: Option<String>,
    pub peak_bytes: u64,
    pub phase: Phase,
    /// Whether the step has a backward pass.
    pub is_training: bool,
    /// Null where nothing shows it, or where no axis of the input has the size that was given.
    pub batch: Option<u64>,
    pub input: Option<ModelInput>,
    pub largest_batch: Option<u64>,
    /// The most that PyTorch could reserve now, beside the context, other libraries and other processes.
    pub limit_bytes: Option<u64>,
    /// They add up to `peak_bytes`.
    pub parts: Parts,
    /// Each comes before those inside it.
    pub modules: Vec<ModulePart>,
    /// What the step itself had allocated by then.
    pub lines: Vec<Line>,
    pub tensors: Vec<LargeTensor>,
    /// The lowest peak comes first.
    pub what_if: Vec<WhatIf>,
    /// For each of so many equal stretches of the step, its fullest moment: parameters, optimizer state, gradients,
    /// activations, temporaries and the rest.
    #[schema(value_type = Vec<Vec<u64>>)]
    pub curve_bytes: Vec<Amounts>,
    pub phases: Vec<PhaseSpan>,
    /// For a JAX program, largest first. `peak_bytes` is then the first's, and nothing is recorded or predicted.
    pub compiled: Vec<CompiledFunction>,
    pub notes: Vec<String>,
}
