"""Each library's out-of-memory messages, with the bytes that were asked for and the right verdict."""

from . import MIB

GIB = 1024 * MIB
OLD = "RuntimeError: CUDA out of memory. Tried to allocate "
NEW = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate "
TAIL = " If reserved but unallocated memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation."
OWN = "Including non-PyTorch memory, this process has {} memory in use. "
OF = "Of the allocated memory {} is allocated by PyTorch, and {} is reserved by PyTorch but unallocated." + TAIL
MESSAGES = {
    "1.0": (OLD + "1024.00 KiB (GPU 0; 11.17 GiB total capacity; 10.90 GiB already allocated; 576.00 KiB free; 30.96 MiB cached)", MIB, "live_data"),
    "1.0 in pieces": (OLD + "1.50 GiB (GPU 1; 15.90 GiB total capacity; 9.00 GiB already allocated; 300.00 MiB free; 5.90 GiB cached)", 1.5 * GIB, "fragmentation"),
    "1.4 crowded": (OLD + "20.00 MiB (GPU 0; 10.76 GiB total capacity; 1.10 GiB already allocated; 9.44 MiB free; 1.15 GiB reserved in total by PyTorch)", 20 * MIB, "neighbour"),
    "1.8 limited": (OLD + "512.00 MiB (GPU 0; 39.59 GiB total capacity; 3.70 GiB already allocated; 34.00 GiB free; 3.96 GiB allowed; 3.72 GiB reserved in total by PyTorch)", 512 * MIB, "live_data"),
    "1.13 huge": (OLD + "149.01 GiB (GPU 0; 23.69 GiB total capacity; 2.00 MiB already allocated; 22.90 GiB free; 2.00 MiB reserved in total by PyTorch) If reserved memory is >> allocated memory try setting max_split_size_mb", 149.01 * GIB, "too_large"),
    "2.1 typo": (NEW + "2.00 GiB. GPU 0 has a total capacty of 23.65 GiB of which 1.00 GiB is free. " + OWN.format("22.60 GiB") + OF.format("14.00 GiB", "8.10 GiB"), 2 * GIB, "fragmentation"),
    "2.4": (NEW + "256.00 MiB. GPU 0 has a total capacity of 9.77 GiB of which 185.50 MiB is free. " + OWN.format("9.43 GiB") + OF.format("9.04 GiB", "142.12 MiB"), 256 * MIB, "live_data"),
    "2.4 crowded": (NEW + "1.00 GiB. GPU 0 has a total capacity of 79.15 GiB of which 500.00 MiB is free. Process 4121 has 70.00 GiB memory in use. " + OWN.format("8.60 GiB") + OF.format("8.00 GiB", "100.00 MiB"), GIB, "neighbour"),
    "container": (NEW + "1.00 GiB. GPU 0 has a total capacity of 14.75 GiB of which 200.00 MiB is free. Process 88213 has 14.55 GiB memory in use. " + OF.format("14.10 GiB", "300.00 MiB"), GIB, "live_data"),
    "container crowded": (NEW + "1.00 GiB. GPU 0 has a total capacity of 39.39 GiB of which 100.00 MiB is free. Process 7 has 33.00 GiB memory in use. Process 9 has 6.20 GiB memory in use. " + OF.format("5.60 GiB", "100.00 MiB"), GIB, "neighbour"),
    "unknown own": (NEW + "96.00 MiB. GPU 0 has a total capacity of 8.00 GiB of which 0 bytes is free. " + OWN.format("17179869184.00 GiB") + OF.format("7.20 GiB", "60.00 MiB"), 96 * MIB, "live_data"),
    "private pools": (NEW + "1.00 GiB. GPU 3 has a total capacity of 79.10 GiB of which 400.00 MiB is free. " + OWN.format("78.70 GiB") + "Of the allocated memory 76.50 GiB is allocated by PyTorch, with 62.00 MiB allocated in private pools (e.g., CUDA Graphs), and 200.00 MiB is reserved by PyTorch but unallocated.", GIB, "live_data"),
    "allowed": (NEW + "512.00 MiB. GPU 0 has a total capacity of 139.80 GiB of which 135.19 GiB is free. " + OWN.format("4.60 GiB") + "4.19 GiB allowed; " + OF.format("128.00 MiB", "3.88 GiB"), 512 * MIB, "fragmentation"),
    "outside": (NEW + "1.00 GiB. GPU 0 has a total capacity of 39.39 GiB of which 100.00 MiB is free. " + OWN.format("39.20 GiB") + OF.format("8.00 GiB", "50.00 MiB"), GIB, "unknown"),
    "cut short": (NEW + "64.00 MiB. GPU ", 64 * MIB, "unknown"),
    "exabyte": (NEW + "more than 1EB memory.", 2**60, "too_large"),
    "async": ("torch.OutOfMemoryError: Allocation on device 0 would exceed allowed memory. (out of memory)\nCurrently allocated     : 7.20 GiB\nRequested               : 640.00 MiB\nDevice limit            : 8.00 GiB\nFree (according to CUDA): 0 bytes\nPyTorch limit (set by user-supplied memory fraction)\n                        : 17179869184.00 GiB", 640 * MIB, "live_data"),
    "runtime": ("RuntimeError: CUDA error: out of memory", None, "unknown"),
    "0.4": ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", None, "unknown"),
    "cupy": ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 2,147,483,648 bytes (allocated so far: 9,663,676,416 bytes).", 2 * GIB, "unknown"),
    "cupy limited": ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 536,870,912 bytes (allocated so far: 805,306,368 bytes, limit set to: 1,073,741,824 bytes).", 512 * MIB, "live_data"),
    "cupy 5": ("cupy.cuda.memory.OutOfMemoryError: out of memory to allocate 8796093022208 bytes (total 8796093022208 bytes)", 8192 * GIB, "too_large"),
    "jax": ("jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4294967296 bytes.", 4 * GIB, "unknown"),
    "jax huge": ("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4.00TiB.", 4096 * GIB, "too_large"),
    "tensorflow": ("ResourceExhaustedError: OOM when allocating tensor with shape[256,1024,1024] and type half on /job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc [Op:MatMul]", 512 * MIB, "unknown"),
    "tensorflow log": ("W tensorflow/core/common_runtime/bfc_allocator.cc:462] Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.00GiB (rounded to 1073741824)\nLimit:                     10737418240\nInUse:                     10200547328\nMaxInUse:                  10200547328", GIB, "live_data"),
    "small and crowded": (OLD + "20.00 MiB (GPU 0; 2.00 GiB total capacity; 10.00 MiB already allocated; 4.00 MiB free; 22.00 MiB reserved in total by PyTorch)", 20 * MIB, "neighbour"),
    "small and full": (OLD + "20.00 MiB (GPU 0; 4.00 GiB total capacity; 2.44 GiB already allocated; 0 bytes free; 2.48 GiB reserved in total by PyTorch)", 20 * MIB, "live_data"),
    "cut before its cache": (OLD + "1.50 GiB (GPU 1; 15.90 GiB total capacity; 9.00 GiB already allocated; 300.00 MiB free; 5.9", 1.5 * GIB, "unknown"),
    "caught, then fatal": (NEW + "more than 1EB memory.\nRetrying.\n" + NEW + "64.00 MiB. GPU ", 64 * MIB, "unknown"),
    "driver": ("RuntimeError: CUDA driver error: out of memory", None, "unknown"),
    "cupy 5 limited": ("cupy.cuda.memory.OutOfMemoryError: out of memory to allocate 536870912 bytes (total 1342177280 bytes, limit set to 1073741824 bytes)", 512 * MIB, "live_data"),
    "jax after a warning": ("Allocator (GPU_0_bfc) ran out of memory trying to allocate 16.02GiB with freed_by_count=0. The caller indicates that this is not a failure\nXlaRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 2.99GiB (3206250496B) on device ordinal 0", 3206250496, "unknown"),
    "xla's driver": ("cuda_driver.cc:924] failed to allocate 11.17G (11996954624 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY", 11996954624, "unknown"),
    "tensorflow among other limits": ("memory_limit: 268435456\nbfc_allocator.cc:246] tried to allocate 0 bytes\nLimit: 10737418240\nInUse: 10200547328\nResourceExhaustedError: OOM when allocating tensor with shape[256,1024,1024] and type float on /device:GPU:0\ntime_limit: 3600", GIB, "live_data"),
    "tensorflow's copy": ("InternalError: Dst tensor is not initialized.", None, "unknown"),
    "rmm": ("MemoryError: std::bad_alloc: out_of_memory: CUDA error at: cuda_memory_resource.hpp", None, "unknown"),
    "rmm's pool": ("MemoryError: std::bad_alloc: RMM failure at:/env/include/rmm/mr/device/pool_memory_resource.hpp:182: Maximum pool size exceeded", None, "unknown"),
    "rmm's size": ("MemoryError: std::bad_alloc: out_of_memory: RMM failure at:pool_memory_resource.hpp:262: Maximum pool size exceeded (failed to allocate 1.500000 GiB): Not enough room to grow", 1.5 * GIB, "unknown"),
    "paddle": ("MemoryError: ResourceExhaustedError:\nOut of memory error on GPU 0. Cannot allocate 2.500000GB memory on GPU 0, 14.250000GB memory has been allocated and available memory is only 1.500000GB.", 2.5 * GIB, "unknown"),
    "julia after a status": ("Effective GPU memory usage: 7.74% (617.375 MiB/7.792 GiB)\nMemory pool usage: 0 bytes (0 bytes reserved)\nERROR: Out of GPU memory trying to allocate 1.000 GiB\nEffective GPU memory usage: 99.55% (7.757 GiB/7.792 GiB)\nMemory pool usage: 7.305 GiB (7.406 GiB reserved)", GIB, "live_data"),
    "numba": ("numba.cuda.cudadrv.driver.CudaAPIError: [2] Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY", None, "unknown"),
    "pycuda": ("pycuda._driver.MemoryError: cuMemAlloc failed: out of memory", None, "unknown"),
    "julia": ("ERROR: Out of GPU memory trying to allocate 512.000 MiB\nEffective GPU memory usage: 99.55% (11.688 GiB/11.741 GiB)\nMemory pool usage: 10.300 GiB (10.406 GiB reserved)", 512 * MIB, "live_data"),
    "julia in pieces": ("ERROR: Out of GPU memory trying to allocate 1.000 GiB\nEffective GPU memory usage: 99.71% (5.782 GiB/5.799 GiB)\nMemory pool usage: 2.852 GiB (5.656 GiB reserved)", GIB, "fragmentation"),
}  # fmt: skip
TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    y = x @ x\n{}\nDone in 3.1 s\n'
)
