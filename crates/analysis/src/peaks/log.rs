//! What the probe records of a step, in the order in which it happened.

use serde::{Deserialize, Serialize};

/// A tensor's shape and type.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Form {
    pub shape: Vec<u64>,
    pub dtype: String,
    pub element_bytes: u64,
}

impl Form {
    pub fn bytes(&self) -> u64 {
        self.shape.iter().fold(self.element_bytes, |bytes, size| bytes.saturating_mul(*size))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Module {
    /// The module that the step called, of which this is a part. It is its own root.
    pub root: u32,
    /// From there.
    pub path: String,
    pub class: String,
    /// Whether that class is PyTorch's own, or one of Transformers.
    pub is_builtin: bool,
    pub is_from_transformers: bool,
}

/// As what a tensor was seen. A number is a module's.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Role {
    /// Of the module that was just entered, or is about to be left.
    Input,
    Output,
    Saved,
    Parameter(Option<u32>),
    Gradient(Option<u32>),
    State(Option<u32>),
    Buffer(u32),
}

/// A device is CUDA's number for it, or -1 for the CPU. Forms and modules are places in the log's lists.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Entry {
    /// An allocation or, with negative bytes, a free. `total` is what the allocator then has in use.
    Memory {
        device: i8,
        address: u64,
        bytes: i64,
        total: u64,
        line: Option<(u32, u32)>,
        is_distributed: bool,
    },
    Tensor {
        device: i8,
        address: u64,
        form: u32,
        role: Role,
        needs_gradient: bool,
    },
    /// A gradient from before the step has been freed, which the CPU's allocator does not report.
    Gone(u64),
    Enter(u32),
    Leave,
    /// Its start, or its end.
    Backward(bool),
    Optimizer(bool),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Log {
    pub is_on_cpu: bool,
    pub has_checkpoints: bool,
    pub entries: Vec<Entry>,
    pub forms: Vec<Form>,
    pub modules: Vec<Module>,
    /// The user's functions, each as its file and its name. An entry's line is a place here, and a line's number.
    pub functions: Vec<(String, String)>,
    /// The classes of the optimizers that made a step.
    pub optimizers: Vec<String>,
}
