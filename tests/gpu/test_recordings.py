"""A recording of a real PyTorch job, and the report on it."""

import gzip
import json
import signal
import sys

import pytest
from harness import MIB, until
from harness.recordings import last_ledgers

TRAIN = """
import time, torch
model, kept = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048) for _ in range(4)]).cuda(), []
optimizer = torch.optim.AdamW(model.parameters())
def train(seconds, keeps):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        output = model(torch.randn(512, 2048, device="cuda"))
        output.square().mean().backward(); optimizer.step(); optimizer.zero_grad()
        kept.extend([output.detach()] * keeps)
        time.sleep(0.2)
train(1, False)
"""


def keep_only(file, pid):
    """A recording is of the whole host, where other tests use the GPU too."""
    records = [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]
    for record in records:
        for name in {"processes", "memory"} & set(record if record["type"] in ("state", "change") else ()):
            record[name] = [one for one in record[name] if one["id"].startswith(f"{pid}-")]
    own = [one for one in records if one.get("process", f"{pid}-").startswith(f"{pid}-")]
    file.write_bytes(gzip.compress("\n".join(map(json.dumps, own)).encode()))


@pytest.mark.parametrize("leaks", [False, True])
def test_the_report_has_the_jobs_own_figures_and_its_leak(gpu, leaks):
    script, recorder = gpu.script(TRAIN), gpu.command("record", "job.jsonl.gz")
    script.run(f"train(35, {leaks})")
    ended, in_use = script.value("time.time(), torch.cuda.memory_allocated()")
    file = gpu.folder / "job.jsonl.gz"
    until(lambda: last_ledgers(file, since=ended).get(script.pid, {}).get("in_use_bytes") == in_use)
    recorder.send_signal(signal.SIGINT)
    assert recorder.wait(30) == 0
    keep_only(file, script.pid)

    report = gpu.json("report", "job.jsonl.gz")
    (device,) = report["devices"]
    in_use, reserved, peak = script.value(
        "torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated()"
    )
    assert (device["in_use_bytes"], device["reserved_bytes"]) == (in_use, reserved)
    assert in_use <= device["peak_bytes"] <= peak + gpu.ledger(script.pid)["unclaimed_bytes"]
    assert [finding["kind"] for finding in report["findings"]] == ["leak"] * leaks
    assert gpu.cli("report", "job.jsonl.gz").startswith("Leak." if leaks else "No leak")
    assert "Context" in gpu.cli("report", "job.jsonl.gz", "--html", "-")


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_a_short_peak_is_recorded_though_the_program_empties_its_cache_and_ends(gpu, backend):
    reset = "torch.cuda.reset_peak_memory_stats()" if backend == "native" else ""
    code = "import os, time, torch; kept = torch.ones(2**22, device='cuda')\n"
    code += "while not os.path.exists('go'): time.sleep(0.1)\n"
    code += f"torch.empty(1000 << 20, device='cuda'); torch.cuda.empty_cache(); {reset}"
    command = ["run", "--record", "memory", "--", sys.executable, "-c", code]
    job = gpu.command(*command, PYTORCH_CUDA_ALLOC_CONF=f"backend:{backend}")
    recorded = lambda: last_ledgers(*gpu.folder.glob("memory/*/recording-*")).values()  # noqa: E731
    until(lambda: any(ledger["in_use_bytes"] for ledger in recorded()), 100)
    (gpu.folder / "go").touch()
    job.communicate()
    (rank,) = gpu.json("report", "memory", "--max-peak", "4100MiB")["ranks"]
    assert rank["peak_bytes"] == pytest.approx(4016 * MIB, abs=4 * MIB)
