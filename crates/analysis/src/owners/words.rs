//! What is said of each owner: its name, why it is there, and what shrinks it.

use vramscope_protocol::{
    action_kind::ActionKind,
    advice::{Tip, View},
    owner::Purpose::{self, *},
};

/// The name for what the driver pins for its own use.
pub const DRIVER: &str = "the CUDA driver";
const ARENAS: [&str; 3] = ["TensorFlow", "JAX", "ONNX Runtime"];
const NO_RETURN: &str = "No action can free this memory. It is freed when the process ends.";

/// For a library and a purpose: why it is there, and what shrinks it besides an action.
const PARTICULAR: [(&str, Purpose, &str, &str); 20] = [
    (DRIVER, Pinned, "The driver keeps this memory for each context's command queues.", NO_RETURN),
    ("PyTorch", Allocator, "PyTorch keeps its tensors here, and caches the blocks that they have freed.", ""),
    (
        "PyTorch",
        Streams,
        "PyTorch creates a pool of streams when the first stream is requested, for example by NCCL or a CUDA graph.",
        NO_RETURN,
    ),
    (
        "PyTorch",
        Pinned,
        "PyTorch caches pinned blocks, and rounds each up to a power of two.",
        "To use less, give the DataLoader `pin_memory=False` or a lower `prefetch_factor`.",
    ),
    (
        "CuPy",
        Allocator,
        "CuPy keeps its arrays in a pool, and caches the blocks that they have freed.",
        "CUPY_GPU_MEMORY_LIMIT caps the pool.",
    ),
    (
        "JAX",
        Allocator,
        "By default JAX takes three quarters of the GPU at its first array, and keeps it.",
        "No action can shrink an arena. Start with XLA_PYTHON_CLIENT_PREALLOCATE=false, or \
         XLA_PYTHON_CLIENT_ALLOCATOR=platform to use no arena.",
    ),
    (
        "JAX",
        Code,
        "Each compiled function is loaded with the constants that it closed over.",
        "Pass large arrays as arguments.",
    ),
    (
        "TensorFlow",
        Allocator,
        "By default TensorFlow takes nearly all of each GPU when it starts, and keeps it.",
        "No action can shrink an arena. Start with TF_FORCE_GPU_ALLOW_GROWTH=true, or hide the GPU with `tf.config.set_visible_devices([], 'GPU')`.",
    ),
    (
        "RMM",
        Allocator,
        "RMM keeps its buffers here. An RMM pool also keeps freed memory.",
        "A `maximum_pool_size` caps the pool.",
    ),
    (
        "ONNX Runtime",
        Allocator,
        "Each session has an arena, which by default doubles when it is full.",
        "Delete the session, or set `arena_extend_strategy` to `kSameAsRequested` and give a `gpu_mem_limit`.",
    ),
    (
        "NCCL",
        Buffers,
        "Each communicator has buffers for every one of its channels.",
        "NCCL_MAX_NCHANNELS and NCCL_BUFFSIZE shrink those buffers.",
    ),
    (
        "NCCL",
        Code,
        "NCCL loads all of its kernels with the first communicator.",
        "No action can free this memory. A job with one rank needs no process group.",
    ),
    (
        "cuBLAS",
        Buffers,
        "cuBLAS keeps a workspace for each handle, and each thread that multiplies matrices gets a handle.",
        "No action can free this memory. Do matrix work on fewer threads.",
    ),
    (
        "cuFFT",
        Buffers,
        "Each FFT plan keeps its tables, and libraries cache their plans.",
        "CuPy's `get_plan_cache().set_size()` and PyTorch's `cufft_plan_cache.max_size` limit the plans.",
    ),
    (
        "cuSOLVER",
        Buffers,
        "cuSOLVER keeps a workspace for each handle, and each thread that calls it gets a handle.",
        "No action can free this memory. Do linear algebra on fewer threads.",
    ),
    (
        "CUPTI",
        Other,
        "A profiler has run, and keeps buffers for its records.",
        "No action can free this memory. Profile in a separate run.",
    ),
    (
        "TensorRT",
        Buffers,
        "TensorRT keeps each engine's weights, and each execution context's activations.",
        "Delete the engine and its contexts, or build it with a lower `set_memory_pool_limit`.",
    ),
    (
        "llama.cpp",
        Buffers,
        "llama.cpp keeps the layers that are on the GPU, their KV cache and its compute buffers.",
        "Lower `--n-gpu-layers` or `--ctx-size`.",
    ),
    (
        "NVSHMEM",
        Buffers,
        "NVSHMEM keeps a heap of the same size in every rank.",
        "NVSHMEM_SYMMETRIC_SIZE sets its size.",
    ),
    (
        "Triton",
        Code,
        "Every kernel that Triton compiles is loaded, including kernels that were only tried during tuning.",
        "No action can free this memory. Tune over fewer configurations.",
    ),
];

/// Some memory is the driver's, whichever library caused it.
pub fn name(library: &str, purpose: Purpose) -> &str {
    match purpose {
        Context => "CUDA context",
        Stacks => "kernel stacks",
        Graphs => "CUDA graphs",
        _ => library,
    }
}

/// `has_no_arena` is known where the ledger counts the library.
pub fn label(name: &str, purpose: Purpose, has_no_arena: bool) -> String {
    match (name, purpose) {
        ("NCCL", Buffers) => "NCCL buffers".into(),
        ("CUPTI", Other) => "the profiler (CUPTI)".into(),
        (_, Allocator) if ARENAS.contains(&name) && !has_no_arena => format!("{name}'s arena"),
        (_, Allocator) => format!("{name}'s allocator"),
        (_, Code) => format!("{name}'s code"),
        (_, Streams) => format!("{name}'s streams"),
        (_, Pool) => format!("{name}'s stream-ordered pool"),
        (_, Textures) => format!("{name}'s textures"),
        (_, Context | Stacks | Graphs | Buffers | Pinned | Other) => name.into(),
    }
}

/// What the actions can do in a process as it is now.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub has_python: bool,
    /// The libraries' caches are cleared only between cells, or where the program calls `safe_point()`.
    pub has_safe_points: bool,
    pub can_shrink_stacks: bool,
}

/// The safe action that shrinks the owner, if it would work now. `has_cache` says that the owner has free blocks.
pub fn action(name: &str, purpose: Purpose, can: Abilities, has_cache: bool) -> Option<Tip> {
    let reclaim = |text| Some(Tip::act(ActionKind::Reclaim, text));
    match (name, purpose) {
        (_, Allocator | Pool) if has_cache => Some(Tip::act(ActionKind::EmptyCache, "returns the cached part.")),
        (_, Stacks) if can.can_shrink_stacks => reclaim("shrinks the stacks."),
        (_, Graphs) => reclaim("returns the memory that no graph is using."),
        ("JAX", Code) if can.has_safe_points => reclaim("clears JAX's caches."),
        ("cuFFT", Buffers) if can.has_safe_points => reclaim("clears the cached plans."),
        (_, Allocator) if can.has_python => Some(Tip::show(View::Holders, "shows what keeps the arrays alive.")),
        _ => None,
    }
}

/// Why it is there, and what shrinks it besides an action.
pub fn explain(name: &str, purpose: Purpose, has_no_arena: bool) -> (String, &'static str) {
    let is_plain = has_no_arena && purpose == Allocator && ARENAS.contains(&name);
    if let Some((.., why, advice)) =
        PARTICULAR.iter().find(|one| (one.0, one.1) == (name, purpose)).filter(|_| !is_plain)
    {
        return ((*why).into(), advice);
    }
    match purpose {
        Context => (
            "The driver needs this much memory for each context, even an empty context.".into(),
            "This memory is freed when the process ends. CUDA_VISIBLE_DEVICES keeps a process off the GPUs that it \
             does not need.",
        ),
        Stacks => (
            "The driver keeps a stack for every thread that the GPU can run, each of the largest size that any \
             kernel has needed."
                .into(),
            "Large local arrays in a kernel make the stacks grow.",
        ),
        Graphs => ("The driver keeps what a CUDA graph has allocated, even after the graph is destroyed.".into(), ""),
        Code => (
            format!("The kernels of {name} that have been used stay loaded."),
            "No action can free this memory. With CUDA_MODULE_LOADING=LAZY, the default, unused kernels take nothing.",
        ),
        Streams => (format!("The driver needs some memory for the streams that {name} has created."), NO_RETURN),
        Pool => (
            format!("A driver pool serves the asynchronous allocations of {name}, and keeps freed memory."),
            "The pool's release threshold sets how much the pool keeps.",
        ),
        Allocator => (format!("The arrays of {name} are here."), ""),
        Pinned => (
            format!("This memory was locked for fast transfers by {name}, and cannot be swapped out."),
            "No action can free this memory. Only the code that locked it can.",
        ),
        Buffers | Textures | Other => (
            format!("This memory was allocated directly by {name}."),
            "No action can free this memory. Only the code that allocated it can, for example by closing a handle or \
             a session.",
        ),
    }
}
