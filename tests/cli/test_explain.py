"""`vramscope explain`, on each library's wordings, as people paste them."""

import json
import subprocess
import textwrap
from itertools import zip_longest

import pytest
from harness import MIB
from harness.lab import ROOT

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


def wrapped(text, width):
    return "\n".join(line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width))


DISGUISES = [
    TRACEBACK.format,
    lambda text: "\ufeff" + TRACEBACK.format(text).replace("\n", "\r\n"),
    lambda text: wrapped(text, 80),
    lambda text: textwrap.indent(wrapped(TRACEBACK.format(text), 67), "[rank3]: "),
    lambda text: textwrap.indent(
        TRACEBACK.format(text), "(VllmWorker rank=3 pid=1090) ERROR 06-05 06:18:13 [run.py:470] "
    ),
    lambda text: "\x1b[0;31m" + text.replace(": ", "\x1b[0m: ", 1).replace(" GiB", "\x1b[1m GiB\x1b[0m"),
    lambda text: json.dumps({"evalue": text}),
    lambda text: json.dumps(json.dumps(wrapped(text, 80))),
    lambda text: text.replace(" GiB", "^[[1;36m GiB[0m"),
    lambda text: "\n".join(f"| {line:70} |" for line in wrapped(text, 70).splitlines()),
    str.upper,
    lambda text: "".join(
        json.dumps({"log": piece, "stream": "stderr", "time": "2026-05-01T10:00:00Z"}) + "\n"
        for line in wrapped(text, 80).splitlines()
        for piece in (line[:33], line[33:] + "\n")
    ),
]
LOGGERS = [
    "2026-05-01 10:00:{0:02},123 - train - ERROR - ",
    "2026-05-01 10:00:{0:02}.123 | ERROR    | __main__:fit:12 - ",
    "2026-05-01T10:00:{0:02}.1-07:00 stderr F ",
    "May 01 10:00:{0:02} node7 python[1234]: ",
    "E0501 10:00:{0:02}.123456 1234 train.py:55] ",
    "10:00:{0:02} ",
    "{0}.5s {0} ",
    "ERROR:root:",
    "job.log:{0}:",
    "gpu-a: ",
    "[3] ",
]
DISGUISES += [
    lambda text, prefix=prefix: "\n".join(
        prefix.format(at) + line for at, line in enumerate(wrapped(text, 61).splitlines(), 9)
    )
    for prefix in LOGGERS
]


def explain(lab, text, *flags):
    child = lab.start(["vramscope", "explain", *flags], *[subprocess.PIPE] * 3)
    return (*child.communicate(text), child.returncode)


@pytest.mark.parametrize("name", MESSAGES)
def test_each_wording_gets_its_verdict_however_it_is_pasted(lab, name):
    message, requested, cause = MESSAGES[name]
    clean = json.loads(explain(lab, message, "--json")[0])
    assert (clean["requested_bytes"], clean["cause"]) == (requested and int(requested), cause)
    assert clean["advice"]
    for disguise in DISGUISES:
        assert json.loads(explain(lab, disguise(message), "--json")[0]) == clean, disguise(message)


def test_people_get_the_figures_and_the_cure(lab):
    assert "PID 4121, with 70.0 GiB" in explain(lab, MESSAGES["2.4 crowded"][0])[0]
    assert "expandable_segments:True" in explain(lab, MESSAGES["2.1 typo"][0])[0]
    assert "`vramscope run`" in explain(lab, MESSAGES["numba"][0])[0]


def test_ranks_that_talk_over_each_other_are_told_apart(lab):
    first, second = (wrapped(MESSAGES[name][0], 90).splitlines() for name in ("2.1 typo", "2.4"))
    log = "".join(f"[rank0]: {one}\n[rank1]: {other}\n" for one, other in zip_longest(first, second, fillvalue=""))
    assert json.loads(explain(lab, log, "--json")[0])["cause"] == "fragmentation"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "empty"),
        ("ValueError: shapes differ", "no GPU's out-of-memory message"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 800 bytes.", "host's RAM"),
        ("OOM when allocating tensor with shape[9] and type float on /device:CPU:0 by allocator cpu", "host's RAM"),
        ("Effective GPU memory usage: 99.71% (5.782 GiB/5.799 GiB)", "no GPU's out-of-memory message"),
        ("    data = [0] * n\nMemoryError\n", "host's RAM"),
        (
            "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array with shape (9,)",
            "host's RAM",
        ),
        ("torch.OutOfMemoryError", "no GPU's out-of-memory message"),
        ("MemoryError: the device's arena is full", "no GPU's out-of-memory message"),
        ("x" * (17 * MIB), "over 16 MiB"),
    ],
    ids=range(10),
)
def test_other_text_is_refused_with_the_cause(lab, text, cause):
    _, errors, status = explain(lab, text)
    assert (status, cause in errors) == (1, True)


@pytest.mark.parametrize("fatal_rank", [0, 1])
@pytest.mark.parametrize("caught", ["WARNING caught {}\nretrying with a smaller batch", TRACEBACK + "epoch 2 loss=0.3"])
@pytest.mark.parametrize("fatal", ["2.4", "runtime"])
def test_the_fatal_error_is_judged_and_not_an_earlier_one_that_was_caught(lab, fatal_rank, caught, fatal):
    log = textwrap.indent(caught.format(MESSAGES["2.1 typo"][0]), "[rank0]: ") + "\n[rank1]: step 5\n"
    log += textwrap.indent(TRACEBACK.format(MESSAGES[fatal][0]), f"[rank{fatal_rank}]: ")
    assert explain(lab, log)[0] == explain(lab, MESSAGES[fatal][0])[0]


@pytest.mark.parametrize(
    "name", ["1.8 limited", "2.4 crowded", "async", "cupy limited", "jax", "julia", "tensorflow log", "paddle"]
)
def test_a_paste_cut_at_any_character_gives_no_false_figure(lab, name):
    message, requested, cause = MESSAGES[name]
    for end in [at for at in range(len(message)) if any(map(str.isdigit, message[max(0, at - 4) : at]))]:
        output, errors, _ = explain(lab, message[:end], "--json")
        found = json.loads(output)
        assert "host's RAM" not in errors, message[:end]
        assert found.get("requested_bytes") in (None, int(requested)), message[:end]
        assert found.get("cause") in (None, "unknown", cause), message[:end]


def test_a_log_can_be_named(lab):
    (lab.folder / "job.log").write_text(OLD + "90.00 GiB (GPU 0; 15.78 GiB total capacity; 0 bytes already allocated)")
    assert lab.json("explain", "job.log")["cause"] == "too_large"
    assert "Cannot read other.log" in lab.fails("explain", "other.log")


@pytest.mark.parametrize(
    "case", json.loads((ROOT / "tests/cases/reports/messages.json").read_text()), ids=lambda it: it["name"]
)
def test_each_stack_gets_its_own_advice_and_what_only_looks_like_gpu_memory_is_told(lab, case):
    for disguise in [str, *DISGUISES[:4], DISGUISES[11]]:
        found = json.loads(explain(lab, disguise(case["text"]), "--json")[0])
        assert any(word in f"{found['summary']} {found['advice']}".lower() for word in case["says"]), disguise(
            case["text"]
        )
        assert found["requested_bytes"] == case["requested_bytes"]
        assert found["library"]


def test_the_rank_that_ran_out_is_judged_among_those_that_timed_out(lab):
    waited = TRACEBACK.format("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)")
    log = textwrap.indent(waited, "[rank0]: ") + textwrap.indent(MESSAGES["2.4"][0], "[rank1]: ")
    assert [json.loads(explain(lab, text, "--json")[0])["cause"] for text in (waited, log)] == [
        "not_memory",
        "live_data",
    ]
