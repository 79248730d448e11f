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
    /// In a list that is the first argument of a model.
    ListItem,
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
    /// A DataLoader with this batch size made a batch.
    Loaded(u64),
    /// An operator starts. Its arguments come next.
    Operator {
        thread: u16,
        name: u32,
    },
    /// That thread's innermost operator ends. Its results come next.
    Return {
        thread: u16,
    },
    /// A tensor, at an offset in elements from its storage's address. The items of a list have the same `argument`.
    Operand {
        argument: u8,
        device: i8,
        storage: u64,
        storage_bytes: u64,
        offset: u64,
        layout: u32,
    },
    Number {
        argument: u8,
        value: i64,
    },
}

/// The names and the sizes in bytes of PyTorch's `ScalarType`s, in their order. The later ones take a byte each.
const SCALAR_TYPES: [(&str, u64); 16] = [
    ("uint8", 1),
    ("int8", 1),
    ("int16", 2),
    ("int32", 4),
    ("int64", 8),
    ("float16", 2),
    ("float32", 4),
    ("float64", 8),
    ("complex32", 4),
    ("complex64", 8),
    ("complex128", 16),
    ("bool", 1),
    ("qint8", 1),
    ("quint8", 1),
    ("qint32", 4),
    ("bfloat16", 2),
];

/// How an operator's tensor lies in its storage.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// Each as its size and its stride.
    pub axes: Vec<(u64, u64)>,
    pub scalar_type: u16,
}

impl Layout {
    pub fn form(&self) -> Form {
        let (dtype, element_bytes) = SCALAR_TYPES.get(usize::from(self.scalar_type)).copied().unwrap_or(("other", 1));
        Form { shape: self.axes.iter().map(|(size, _)| *size).collect(), dtype: dtype.into(), element_bytes }
    }
}

/// What the numbers in the entries about operators stand for. It is empty if this PyTorch's operators cannot be read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Operators {
    pub names: Vec<String>,
    pub layouts: Vec<Layout>,
    /// The step had too many, so the later ones are missing.
    pub is_cut_short: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Log {
    pub is_on_cpu: bool,
    pub has_checkpoints: bool,
    pub entries: Vec<Entry>,
    pub operators: Operators,
    pub forms: Vec<Form>,
    pub modules: Vec<Module>,
    /// The user's functions, each as its file and its name. An entry's line is a place here, and a line's number.
    pub functions: Vec<(String, String)>,
    /// The classes of the optimizers that made a step.
    pub optimizers: Vec<String>,
    /// Another optimizer has weights of a model that was called, and made no step.
    #[serde(default)]
    pub has_idle_optimizer: bool,
}
