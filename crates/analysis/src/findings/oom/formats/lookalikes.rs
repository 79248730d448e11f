//! Messages that only look like a GPU's memory running out.

use vramscope_protocol::finding::Cause::*;

use super::Format;

/// `general` tells when these two apply.
pub static HOST_RAM: Format = Format {
    cause: Some(HostMemory),
    requested: &["you tried to allocate", "unable to allocate"],
    summary: "The host's RAM ran out, or the process reached its limit. The GPU was not the cause.",
    advice: "Load less data at a time, use fewer workers, or give the job more RAM.",
    blames_ram: true,
    example: "DefaultCPUAllocator: can't allocate memory: you tried to allocate 800 bytes.",
    ..Format::BLANK
};
pub static KILLED: Format = Format {
    cause: Some(HostMemory),
    summary: "The process was killed with signal 9, which a full GPU never causes. The usual cause is Linux's OOM \
              killer, when the host's RAM runs out. A scheduler's time limit or `kill -9` looks the same.",
    advice: "`dmesg` or the scheduler's accounting shows whether the RAM ran out. If so, use fewer workers, load \
             less data at a time, or give the job more RAM.",
    example: "RuntimeError: DataLoader worker (pid 71) is killed by signal: Killed.",
    ..Format::BLANK
};

pub const FORMATS: &[Format] = &[
    Format {
        library: "PyTorch",
        signs: &[&["assertion `", "device-side assert"], &["_status_alloc_failed", "_status_not_initialized"]],
        cause: Some(NotMemory),
        summary: "A kernel's assertion failed first, most often for an index that is out of range. The library failed only after that.",
        advice: "Run the program with `CUDA_LAUNCH_BLOCKING=1`, or on the CPU, to find the line. Check token ids and \
                 labels against their tables.",
        example: "Indexing.cu:1: Assertion `index < size` failed.\nCUDA error: CUBLAS_STATUS_ALLOC_FAILED",
        ..Format::BLANK
    },
    Format {
        library: "PyTorch",
        signs: &[&["more than 1eb"], &["distributed_c10d", "_object_list", "gather_object"]],
        cause: Some(NotMemory),
        summary: "A size of over an exabyte is corrupt. This size came from a collective between ranks.",
        advice: "Check that every rank runs the same collectives in the same order, and calls \
                 `torch.cuda.set_device` first.",
        example: "in all_gather_object\nCUDA out of memory. Tried to allocate more than 1EB memory.",
        ..Format::BLANK
    },
    Format {
        library: "PyTorch",
        signs: &[&["defaultcpuallocator"], &["cuda out of memory"]],
        unless: &["total capac"],
        cause: Some(HostMemory),
        requested: &["you tried to allocate"],
        summary: "The host's RAM ran out. The text about CUDA is only a hint that the program prints.",
        advice: "Load less at a time, or use fewer workers.",
        blames_ram: true,
        example: "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes.\nOn CUDA out of memory, use tiles.",
        ..Format::BLANK
    },
    Format {
        library: "PyTorch",
        signs: &[
            &[
                ".pin_memory(",
                "in pin memory thread",
                "cudahostalloc",
                "cudamallochost",
                "cudahostregister",
                "cumemhostalloc",
                "cachinghostallocator",
            ],
            &["out of memory", "out_of_memory", "cudaerrormemoryallocation"],
        ],
        cause: Some(HostMemory),
        summary: "Pinned host memory could not be allocated. WSL allows only a little pinned memory. The same call \
                  also fails if the GPU has too little free memory for a context.",
        advice: "Set `pin_memory=False`, or lower `prefetch_factor` and `num_workers`.",
        blames_others: true,
        example: "return data.pin_memory(device)\nRuntimeError: CUDA error: out of memory",
        ..Format::BLANK
    },
    Format {
        library: "Linux",
        signs: &[&["out of memory: kill", "oom-kill", "oom_kill", "oomkilled", "oom killer"]],
        unless: &["cuda error: out of memory"],
        cause: Some(HostMemory),
        summary: "Linux killed the process because the host ran out of RAM, or the process reached its cgroup's \
                  limit. The GPU was not the cause.",
        advice: "Request more RAM, for example with Slurm's `--mem` or a pod's `limits.memory`, or use fewer workers.",
        blames_ram: true,
        example: "Memory cgroup out of memory: Killed process 7 (python)",
        ..Format::BLANK
    },
    Format {
        library: "Windows",
        signs: &[&["winerror 1455", "os error 1455", "paging file is too small", "error code: <1455>"]],
        cause: Some(HostMemory),
        summary: "The host's RAM and its page file are full. The GPU was not the cause.",
        advice: "Enlarge the page file, under Virtual memory in the advanced system settings. In a PyTorch program, \
                 also lower the DataLoader's `num_workers`, because each worker loads the GPU libraries again.",
        example: "OSError: [WinError 1455] The paging file is too small for this operation to complete.",
        ..Format::BLANK
    },
    Format {
        library: "llama.cpp",
        signs: &[&["allocate cpu buffer", "ggml_backend_cpu_buffer_type_alloc_buffer: failed", "allocate cpu_repack"]],
        unless: &["cudamalloc failed"],
        cause: Some(HostMemory),
        requested: &["buffer of size"],
        summary: "The part of the model that is not on the GPU does not fit in the host's RAM.",
        advice: "Use a smaller model or quantization, lower `--ctx-size`, or raise `--n-gpu-layers` if the GPU has room.",
        blames_ram: true,
        example: "alloc_tensor_range: failed to allocate CPU buffer of size 9",
        ..Format::BLANK
    },
    Format {
        library: "Ray",
        signs: &[&["node running low on memory", "killed due to memory pressure"]],
        cause: Some(HostMemory),
        summary: "Ray ended a worker because the host's RAM was nearly full. The GPU was not the cause.",
        advice: "Run fewer tasks at once by giving each more `num_cpus`, or use a node with more RAM.",
        example: "Task was killed due to the node running low on memory.",
        ..Format::BLANK
    },
    Format {
        library: "Linux",
        signs: &[&[
            "out of shared memory",
            "insufficient shared memory",
            "unable to write to file </torch_",
            "unable to allocate shared memory",
            "error while creating shared memory segment",
            "failed to extend /dev/shm",
        ]],
        cause: Some(HostMemory),
        summary: "/dev/shm is full. That is host memory, and Docker gives a container only 64 MiB of it.",
        advice: "Start the container with `--shm-size=8g` or `--ipc=host`, or lower the DataLoader's `num_workers`.",
        example: "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
        ..Format::BLANK
    },
    Format {
        library: "Triton",
        signs: &[&["out of resource: shared memory", "out of resource: registers", "out of resource: triton_"]],
        cause: Some(KernelResources),
        summary: "One kernel needs more on-chip memory than this GPU has. Freeing memory cannot help.",
        advice: "Lower the kernel's block sizes or `num_stages`.",
        example: "OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 8.",
        ..Format::BLANK
    },
    Format {
        library: "CUDA",
        signs: &[&["too many resources requested for launch", "uses too much shared data", "launch_out_of_resources"]],
        cause: Some(KernelResources),
        summary: "One kernel needs more registers or on-chip shared memory than a block may have. Freeing memory \
                  cannot help.",
        advice: "Launch the kernel with a smaller block size, or use smaller shared arrays.",
        example: "CUDA error: too many resources requested for launch",
        ..Format::BLANK
    },
    Format {
        library: "NCCL",
        signs: &[&[
            "watchdog caught collective operation timeout",
            "connection closed by peer",
            "remote process exited",
        ]],
        unless: &["out of memory", "out_of_memory"],
        cause: Some(NotMemory),
        summary: "This rank was only waiting for another rank, which had stopped.",
        advice: "Look for the rank that failed first. `vramscope report` finds that rank in all ranks' logs.",
        example: "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9) ran for 600000 milliseconds",
        ..Format::BLANK
    },
    Format {
        library: "TensorFlow",
        signs: &[&["the caller indicates that this is not a failure"]],
        unless: &[
            "resource_exhausted",
            "resourceexhausted",
            "oom when",
            "cuda error",
            "cuda_error",
            "inuse:",
            "_status_",
        ],
        cause: Some(Warning),
        requested: &["trying to allocate"],
        summary: "This line alone is a warning, and not a failure. The program continues with a slower algorithm.",
        advice: "Nothing needs to change. A smaller batch would leave enough memory for the faster algorithm.",
        example: "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.00GiB. The caller indicates that this is not a failure",
        ..Format::BLANK
    },
];
