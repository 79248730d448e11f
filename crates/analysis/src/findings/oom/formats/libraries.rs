//! The messages of libraries that allocate by themselves.

use vramscope_protocol::finding::Cause::*;

use super::Format;

pub const FORMATS: &[Format] = &[
    Format {
        library: "faiss",
        signs: &[&["standardgpuresources"], &["alloc fail"]],
        cause: Some(Unknown),
        requested: &["size"],
        summary: "faiss could not get memory for an index or for its scratch buffer.",
        advice: "Share one `StandardGpuResources` among indexes, and shrink its buffer with `setTempMemory`. Add and search in smaller batches.",
        example: "StandardGpuResources: alloc fail type FlatData dev 0 size 9 bytes",
        ..Format::BLANK
    },
    Format {
        library: "Transformers",
        signs: &[&["some modules are dispatched on the cpu or the disk"]],
        cause: Some(Unknown),
        summary: "The quantized model did not fit in the GPU's free memory.",
        advice: "Load the model in 4 bits, or load a smaller model. To keep the rest on the CPU, pass \
                 `llm_int8_enable_fp32_cpu_offload=True` to `BitsAndBytesConfig`.",
        blames_others: true,
        example: "ValueError: Some modules are dispatched on the CPU or the disk.",
        ..Format::BLANK
    },
    Format {
        library: "XGBoost",
        signs: &[&["memory allocation error on worker"]],
        cause: Some(Unknown),
        requested: &["requested memory:"],
        free: &["free memory:"],
        summary: "The message does not say what filled the GPU: XGBoost itself, another library in the process, or \
                  another process.[ The GPU had {free memory:} free.]",
        advice: "XGBoost needs less with a `QuantileDMatrix`, a lower `max_bin` or `max_depth`, or external memory.",
        blames_others: true,
        example: "Memory allocation error on worker 0: std::bad_alloc",
        ..Format::BLANK
    },
    Format {
        library: "NCCL",
        signs: &[&["nccl"], &["failed to cuda calloc", "cuda failure 2 'out of memory", "cuda failure 'out of memory"]],
        cause: Some(Unknown),
        requested: &["failed to cuda calloc async", "failed to cuda calloc"],
        summary: "NCCL allocates its buffers outside PyTorch's cache, at a group's first collective, and there was \
                  not enough free memory.",
        advice: "Run one collective on each group before the model is built, or call `torch.cuda.empty_cache()` \
                 before the first collective. Check that each rank sets its own device.",
        example: "NCCL WARN Failed to CUDA calloc 9 bytes",
        ..Format::BLANK
    },
    Format {
        library: "TensorFlow",
        signs: &[&[
            "could not create cudnn handle",
            "failed to create cublas handle",
            "failed to get convolution algorithm",
        ]],
        cause: Some(Setting),
        summary: "TensorFlow takes nearly all GPU memory at startup, which may leave too little for cuDNN and cuBLAS.",
        advice: "Start the program with `TF_FORCE_GPU_ALLOW_GROWTH=true`, or call \
                 `tf.config.experimental.set_memory_growth`. If the error remains, check cuDNN's version.",
        example: "Could not create cudnn handle: CUDNN_STATUS_ALLOC_FAILED",
        ..Format::BLANK
    },
    Format {
        library: "cuDNN",
        signs: &[&[
            "cudnn_status_not_initialized",
            "cudnn_status_alloc_failed",
            "device_allocation_failed",
            "cudnn_status_internal_error",
            "unable to find a valid cudnn algorithm",
            "unable to find an engine to execute",
        ]],
        cause: Some(Unknown),
        summary: "cuDNN often fails this way when the GPU is full. A version mismatch causes the same error.",
        advice: "Try a much smaller batch. If the error remains, check that the loaded cuDNN is the version that \
                 came with the framework.",
        blames_others: true,
        example: "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
        ..Format::BLANK
    },
    Format {
        library: "cuBLAS",
        signs: &[&["cublas_status_alloc_failed", "cublas_status_not_initialized"]],
        cause: Some(Unknown),
        summary: "cuBLAS takes memory for its handle outside the framework's cache, so the GPU may have been full. \
                  An error in an earlier kernel causes the same message.",
        advice: "Try a smaller batch. If the GPU has free memory, run the program with `CUDA_LAUNCH_BLOCKING=1` to \
                 find the earlier error.",
        blames_others: true,
        example: "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        ..Format::BLANK
    },
    Format {
        library: "CTranslate2",
        signs: &[&["cuda failed with error out of memory"]],
        cause: Some(Unknown),
        summary: "The model and its batch did not fit in the GPU's free memory.",
        advice: "Load the model with `compute_type=\"int8_float16\"`, lower `batch_size` or `beam_size`, or use a \
                 smaller model.",
        blames_others: true,
        example: "RuntimeError: CUDA failed with error out of memory",
        ..Format::BLANK
    },
    Format {
        library: "PyTorch",
        signs: &[&["nvml_success == r internal assert failed"], &["cudacachingallocator"]],
        cause: Some(Unknown),
        summary: "PyTorch could not list the GPU's processes for its usual message, as happens on MIG and on Jetson. \
                  The assertion hides that the memory was full.",
        advice: "Use a smaller batch or a smaller model, or a larger MIG instance. On Jetson, the GPU shares the \
                 host's RAM, so close other programs.",
        example: "NVML_SUCCESS == r INTERNAL ASSERT FAILED at \"c10/cuda/CUDACachingAllocator.cpp\":9",
        ..Format::BLANK
    },
    Format {
        library: "JAX",
        signs: &[&["can't reduce memory use below"], &["resource_exhausted"]],
        cause: Some(TooLarge),
        requested: &["while trying to allocate", "allocate request for"],
        summary: "One compiled function needs more memory than XLA has.[ The function needs {only reduced to}][, and \
                  XLA has {reduce memory use below}.]",
        advice: "Freeing memory cannot help. Use a smaller input, shard the function over more GPUs, or use `jax.remat`.",
        example: "Can't reduce memory use below 2.00GiB by rematerialization; only reduced to 3.00GiB\n\
                  RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.",
        ..Format::BLANK
    },
    Format {
        library: "JAX",
        signs: &[&["bufferassignment stats"]],
        cause: Some(LiveData),
        requested: &["while trying to allocate"],
        summary: "One compiled function needs more memory than is available.[ The function needs {total allocation:} \
                  in total.][ Its outputs are {maybe_live_out allocation:}.]",
        advice: "Use a smaller batch, `jax.remat` or `donate_argnums`. `XLA_CLIENT_MEM_FRACTION` gives JAX more of the GPU, if `XLA_PYTHON_CLIENT_MEM_FRACTION` is not set too.",
        example: "Out of memory while trying to allocate 9 bytes.\nBufferAssignment stats:",
        ..Format::BLANK
    },
    Format {
        library: "PyTorch",
        signs: &[&["mps backend out of memory"]],
        cause: Some(LiveData),
        requested: &["tried to allocate"],
        summary: "The program has reached PyTorch's memory limit on a Mac.[ The program has {mps allocated:}][ and \
                  {other allocations:} more,][ of {max allowed:}.]",
        advice: "Use a smaller batch, or call `torch.mps.empty_cache()`. `PYTORCH_MPS_HIGH_WATERMARK_RATIO` raises the limit, at the risk of freezing the Mac.",
        example: "MPS backend out of memory (MPS allocated: 1 GB, other allocations: 1 GB, max allowed: 2 GB). Tried to allocate 9 MB",
        ..Format::BLANK
    },
];
