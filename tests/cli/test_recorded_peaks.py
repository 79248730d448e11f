"""A recording's peak is the allocator's high-water mark. A figure that was only sampled passes no limit."""

import subprocess
import sys

import psutil
from harness import MIB, until
from harness.parts import PROGRAMS
from harness.recordings import last_ledgers

START = "import os, raw_cuda as cuda; cuda.start(); pool = cuda.pool(); cuda.churn(pool, 10); input(); "
SPIKE = "cuda.churn(pool, -4000); cuda.call('cuMemPoolTrimTo', pool, None)"


def start(lab, code):
    command = ["vramscope", "run", "--record", "memory", "--", sys.executable, "-c", code]
    job = lab.start(command, subprocess.PIPE, stderr=subprocess.PIPE, PYTHONPATH=str(PROGRAMS))
    recorded = lambda: last_ledgers(*lab.folder.glob("memory/*/recording-*")).values()  # noqa: E731
    until(lambda: any(ledger["in_use_bytes"] for ledger in recorded()), 60)
    return job


def test_a_peak_in_the_programs_last_moment_is_recorded(standin):
    assert "The highest peak was 3.9 GiB" in start(standin, START + SPIKE).communicate("\n")[1]
    (rank,) = standin.json("report", "memory")["ranks"]
    assert (rank["peak_bytes"], rank["peak_ceiling_bytes"]) == (4010 * MIB, 4010 * MIB)
    (file,) = standin.folder.glob("memory/*/recording-*")
    for given in ("memory", file):
        assert "over the --max-peak" in standin.fails("report", given, "--max-peak", "1GiB")
        assert "3.9 GiB" in standin.cli("report", given, "--max-peak", "4GiB")
    assert not list(standin.folder.glob("run/*"))


def test_a_program_that_ends_with_no_warning_leaves_a_lower_bound(standin):
    start(standin, f"{START}{SPIKE}; os._exit(0)").communicate("\n")
    assert "lower bound" in standin.fails("report", "memory", "--max-peak", "9GiB")


def test_a_recorder_that_was_killed_is_reported_and_passes_no_check(standin):
    job = start(standin, START + SPIKE)
    (folder,) = standin.folder.glob("memory/*")
    (recorder,) = [one for one in psutil.process_iter(["cmdline"]) if str(folder) in (one.info["cmdline"] or ())]
    recorder.kill()
    job.communicate("\n")
    assert "The recording of 1 rank ends early" in standin.cli("report", "memory")
    for given in ("memory", *folder.glob("recording-*")):
        assert "ends early" in standin.fails("report", given, "--max-peak", "9GiB")


def test_a_secret_on_the_command_line_is_neither_stored_nor_served_and_still_excludes(standin):
    code = START.replace("10)", "10, -200)")
    command = ["vramscope", "run", "--", sys.executable, "-c", code, "--token", "s3cr3t", "--tokenizer", "gpt2"]
    job, server = standin.start(command, subprocess.PIPE, PYTHONPATH=str(PROGRAMS)), standin.serve()
    until(lambda: (standin.listed(job.pid) or {}).get("memory"))
    assert server.process_of(job.pid)["command"].endswith("--token *** --tokenizer gpt2")
    standin.cli("record", "file.jsonl", "--duration", "0.3s")
    assert "--tokenizer" in (text := (standin.folder / "file.jsonl").read_text()) and "s3cr3t" not in text
    assert [one["pid"] for one in standin.json("cleanup", "--exclude", "s3cr3t", "--dry-run")["spared"]] == [job.pid]
