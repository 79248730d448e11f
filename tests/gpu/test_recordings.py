"""A recording of a real PyTorch job, and the report on it."""

import gzip
import json
import signal

import pytest
from harness import until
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
