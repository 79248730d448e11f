//! The live allocations that the driver was seen to make, each with the call that caused it.

use std::sync::Arc;

use vramscope_protocol::owner::Purpose;

/// A frame of an interpreter that runs on the calling thread.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ScriptFrame {
    pub file: String,
    pub line: u32,
    pub is_module: bool,
    /// It is in the middle of an `import` statement.
    pub is_importing: bool,
}

/// It is called inside the driver, so it must take no lock. The innermost frame comes first.
pub type ScriptReader = fn() -> Vec<ScriptFrame>;

/// The stack of one call into the driver. Allocations with equal stacks share it.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct CallStack {
    /// An address in the driver's function that was called.
    pub entry: usize,
    /// An address in each calling instruction outside the driver, innermost first.
    pub native: Vec<usize>,
    pub script: Vec<ScriptFrame>,
}

#[derive(Clone, Debug)]
pub struct Allocation {
    /// `None` while nothing has told which GPU it is on.
    pub uuid: Option<Arc<str>>,
    pub size_bytes: u64,
    pub address: Option<u64>,
    pub is_on_host: bool,
    /// Another process was allowed to open it.
    pub is_shared: bool,
    /// Later allocations have higher numbers.
    pub number: u64,
    pub stack: Arc<CallStack>,
}

/// The sizes from which the stack limit that a program chose can be worked out.
#[derive(Clone, Copy, Debug, Default)]
pub struct StackHistory {
    /// The largest allocation of a new context, which is its stacks at the default limit.
    pub initial_bytes: u64,
    /// The largest that the program caused by setting a limit.
    pub chosen_bytes: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Allocations {
    pub live: Vec<Allocation>,
    /// By the GPU's UUID.
    pub stack_histories: Vec<(Option<Arc<str>>, StackHistory)>,
    /// It moves with every allocation and every free.
    pub version: u64,
    /// No context existed yet when the watching began.
    pub is_complete: bool,
    /// The driver has mapped an allocation at the size that was read for it, so its calls are understood.
    pub is_confirmed: bool,
}

/// Where an address in the process's code is.
#[derive(Clone, Debug, Default)]
pub struct CodePlace {
    pub file: String,
    pub symbol: Option<String>,
    /// As the file's own tables count it.
    pub file_address: u64,
}

/// What a call into the driver was for, and who made it.
pub struct Caller {
    /// `None` where the driver acted on a thread of its own.
    pub purpose: Option<Purpose>,
    /// Innermost first, without the vendor's runtime.
    pub frames: Vec<CodePlace>,
}
