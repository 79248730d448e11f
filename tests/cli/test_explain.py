"""`vramscope explain`, on each library's wordings, as people paste them."""

import json
import subprocess
import textwrap
from itertools import zip_longest

import pytest
from harness import MIB
from harness.lab import ROOT
from harness.oom_messages import MESSAGES, OLD, TRACEBACK


def wrapped(text, width):
    return "\n".join(line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width))


DISGUISES = [
    TRACEBACK.format,
    lambda text: "\ufeff" + TRACEBACK.format(text).replace("\n", "\r\n"),
    lambda text: wrapped(text, 80),
    lambda text: textwrap.indent(wrapped(TRACEBACK.format(text), 67), "[rank3]: "),
    lambda text: textwrap.indent(TRACEBACK.format(text), "(Actor rank=3 pid=1090) ERROR 06-05 06:18:13 [run.py:470] "),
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
        ("ValueError: shapes differ", "no GPU out-of-memory message"),
        ("Effective GPU memory usage: 99.71% (5.782 GiB/5.799 GiB)", "no GPU out-of-memory message"),
        ("Offloading the VAE to avoid CUDA out of memory errors.", "no GPU out-of-memory message"),
        ("Warning: a long context may cause the GPU to run out of memory", "no GPU out-of-memory message"),
        ("    except torch.OutOfMemoryError:\nKeyError: 'x'", "no GPU out-of-memory message"),
        ("If out-of-memory error occurs during cudagraph capture, use eager mode.", "no GPU out-of-memory message"),
        ("|  CUDA OOMs: 0  |  cudaMalloc retries: 0  |", "no GPU out-of-memory message"),
        ("worker stopped by signal 90, exit code 1370", "no GPU out-of-memory message"),
        ("MemoryError: the device's arena is full", "no GPU out-of-memory message"),
        ("x" * (17 * MIB), "no GPU out-of-memory message"),
    ],
    ids=range(11),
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
        assert any(word in "{cause} {summary} {advice}".format(**found).lower() for word in case["says"]), disguise(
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


def verdict(lab, text):
    return json.loads(explain(lab, text, "--json")[0])


@pytest.mark.parametrize(
    "text",
    [
        "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 800 bytes.",
        "OOM when allocating tensor with shape[9] and type float on /device:CPU:0 by allocator cpu",
        "    data = [0] * n\nMemoryError\n",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB for an array with shape (9,)",
        "terminate called after throwing an instance of 'std::bad_alloc'",
        "[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : Exception during initialization: bad allocation",
        "Using GPU 0\nepoch 3\nKilled\n",
        "run.sh: line 9: 41213 Killed                  python train.py\ncopying results",
        "failed (exitcode: -9) local_rank: 0 (pid: 77) of binary: python",
        "Command '['python', 'fit.py']' died with <Signals.SIGKILL: 9>.",
    ],
    ids=range(10),
)
def test_the_hosts_ram_and_a_killed_process_get_that_verdict(lab, text):
    assert verdict(lab, text)["cause"] == "host_memory"


@pytest.mark.parametrize(
    "text",
    [
        "torch.OutOfMemoryError",
        "PxgCudaDeviceMemoryAllocator fail to allocate memory 100 bytes",
        "Device #1: Not enough allocatable device memory for this attack",
        "vkAllocateMemory returned VK_ERROR_OUT_OF_DEVICE_MEMORY",
        "clEnqueueNDRangeKernel(): CL_MEM_OBJECT_ALLOCATION_FAILURE",
        "[h264_nvenc @ 0x55] CreateInputBuffer failed: out of memory (10)",
        "Kokkos ERROR: Cuda memory space failed to allocate 3 GiB (label='u')",
        "solver: could not allocate the work array on the GPU\nKilled",
    ],
    ids=range(8),
)
def test_a_failure_on_the_gpu_in_no_known_format_gets_the_general_verdict(lab, text):
    found = verdict(lab, text)
    assert (found["cause"], "vramscope ps" in found["advice"]) == ("unknown", True)


@pytest.mark.parametrize("name", MESSAGES)
def test_a_verdict_is_no_error_and_windows_gets_no_linux_command(lab, name):
    message = MESSAGES[name][0]
    printed, _, _ = explain(lab, message)
    refusal = explain(lab, printed)[1]
    assert "no GPU out-of-memory message" in refusal
    assert explain(lab, refusal)[1] == refusal
    assert explain(lab, f"{message}\nvramscope: {printed}")[0] == printed

    on_windows = verdict(lab, 'File "C:\\Users\\a\\train.py", line 3\n' + message)
    assert on_windows["cause"] == MESSAGES[name][2]
    assert not [it for it in ("vramscope", "free -h", "expandable_segments") if it in on_windows["advice"]]


@pytest.mark.parametrize(
    "figures",
    [
        "8.00 GiB total capacity; 5.00 GiB already allocated; 100.00 MiB free; 2.00 GiB reserved in total",
        "8.00 GiB total capacity; 5.00 GiB already allocated; 0 bytes free; 14.00 GiB reserved in total",
        "8.00 GiB total capacity; 7.00 GiB already allocated; 3.00 GiB free; 7.50 GiB reserved in total",
    ],
    ids=range(3),
)
def test_figures_that_contradict_each_other_give_no_cause(lab, figures):
    assert verdict(lab, f"{OLD}4.00 GiB (GPU 0; {figures} by PyTorch)")["cause"] == "unknown"


def test_a_bound_is_no_exact_size_and_pytorchs_windows_wording_gets_no_linux_command(lab):
    assert (
        "an exbibyte or more" in verdict(lab, "CUDA out of memory. Tried to allocate more than 1EB memory.")["summary"]
    )
    assert (
        "free -h"
        not in verdict(lab, "DefaultCPUAllocator: not enough memory: you tried to allocate 96 bytes.")["advice"]
    )


def test_a_library_is_not_blamed_for_a_request_that_should_have_fitted(lab):
    found = verdict(lab, "Memory allocation error on worker 0\n- Free memory: 11310923776\n- Requested memory: 47996")
    assert "should have fitted" in found["summary"] and "max_bin" not in found["advice"]


@pytest.mark.parametrize("prefix", ["(VllmWorker rank=3 pid=1090) ", "(EngineCore_DP0 pid=7) ", "(Worker_TP1 pid=7) "])
def test_a_line_from_a_vllm_worker_gets_its_flags_and_an_eager_server_is_not_told_to_be_eager(lab, prefix):
    log = "Initializing an engine with config: enforce_eager=True\n" + TRACEBACK.format(MESSAGES["2.4"][0])
    advice = verdict(lab, textwrap.indent(log, prefix))["advice"]
    assert ("--gpu-memory-utilization" in advice, "no_grad" in advice, "--enforce-eager" in advice) == (
        True,
        False,
        False,
    )


@pytest.mark.parametrize(
    "frame",
    [
        '  File "/env/transformers/trainer.py", line 9, in evaluation_loop\n    step()',
        "File /env/transformers/trainer.py:9, in Trainer.evaluation_loop(self)\n----> 9 step()",
        "/env/transformers/trainer.py in evaluation_loop(self)\n----> 9 step()",
        "│ /env/transformers/trainer.py:9 in  │\n│ evaluation_loop  │",
    ],
    ids=["python", "jupyter", "colab", "rich"],
)
def test_a_traceback_in_any_style_gives_the_trainers_own_argument(lab, frame):
    found = verdict(lab, f"{frame}\n{MESSAGES['2.4'][0]}")
    assert ("during evaluation" in found["summary"], "per_device_eval_batch_size" in found["advice"]) == (True, True)
