"""A job's folder as launchers and people leave it, in which rank 2 of four ran out of memory."""

import bz2
import gzip
import json
import lzma
import os
import pickle
import resource
import subprocess

import pytest
from harness import MIB
from harness.lab import ROOT
from harness.oom_messages import MESSAGES, TRACEBACK
from harness.skips import require_program
from harness.snapshots import path

ERROR = TRACEBACK.format(MESSAGES["2.4"][0])
TIMEOUT = TRACEBACK.format("Watchdog caught collective operation timeout")
BAR = " 45%|████▌     | 4500/10000 [00:45<00:55, 99.9it/s, memory=12.3GiB]\r".encode()


def write(lab, name, content):
    (file := lab.folder / name).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content.encode() if isinstance(content, str) else content)


def snapshot(mib):
    blocks = [{"size": mib * MIB, "state": "active_allocated"}]
    return pickle.dumps({"segments": [{"address": 2**40, "total_size": mib * MIB, "blocks": blocks}]})


def write_logs(lab, pattern):
    for rank in range(4):
        write(lab, pattern.format(rank), ERROR if rank == 2 else TIMEOUT)


def labelled(rank, text):
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


def test_loras_rank_and_a_pid_are_not_taken_for_a_rank(lab):
    write_logs(lab, "lora_rank16/out_{}.log")
    write_logs(lab, "pids/4124{}.log")
    assert lab.cli("report", "lora_rank16").startswith("Rank 2 ran out of memory, and is the only one of 4 ranks")
    assert lab.cli("report", "pids").startswith("The process of pids/41242.log ran out of memory")


def test_other_files_are_no_ranks_and_are_listed(lab):
    write_logs(lab, "job/rank{}.log")
    write(lab, "job/job.log", "".join(labelled(rank, ERROR if rank == 2 else TIMEOUT) for rank in (0, 2, 1, 3)))
    write(lab, "job/report.txt", lab.cli("report", "job", "--html", "job/ranks.html"))
    write(lab, "job/train.py", 'if "CUDA out of memory" in str(error): retry()')
    write(lab, "job/slurm.out", ERROR)
    write(lab, "job/metrics.jsonl", '{"loss": 2.1}\n')
    write(lab, "job/args.pkl", pickle.dumps({"lr": 3}))
    found = lab.json("report", "job")
    assert ([(one["rank"], len(one["files"])) for one in found["ranks"]], found["first_failure"]) == (
        [(rank, 2) for rank in range(4)],
        2,
    )
    names = ["args.pkl", "metrics.jsonl", "ranks.html", "report.txt", "slurm.out", "train.py"]
    assert sorted(one["file"] for one in found["passed_over"]) == [f"job/{name}" for name in names]
    assert not any(one["may_matter"] for one in found["passed_over"])
    assert "job/ranks.html is one of vramscope's own reports" in lab.cli("report", "job")


def test_a_ranks_link_opens_its_latest_snapshot(lab, page):
    for rank in range(4):
        write(lab, f"job/iteration_9/rank{rank}_memory_snapshot.pickle", snapshot(100))
    write(lab, "job/iteration_10/rank2_memory_snapshot.pickle", snapshot(200))
    write(lab, "job/iteration_12_exit/rank2_memory_snapshot.pickle", snapshot(300))
    assert [one["in_use_bytes"] // MIB for one in lab.json("report", "job")["ranks"]] == [100, 100, 300, 100]
    server = lab.serve("job", "--no-browser", command="open")
    page.goto(server.link)
    link = page.get_by_role("link", name="iteration_12_exit").get_attribute("href")
    assert server.get(f"snapshots/{link.partition('=')[2]}/moment")["figures"]["in_use_bytes"] == 300 * MIB


def zstd(data):
    program = require_program("zstd", f"{ROOT}/.tools/servers/bin:{os.environ['PATH']}")
    compress = lambda part: subprocess.check_output([program, "-1"], input=part)  # noqa: E731
    return compress(data[:999]) + compress(data[999:])


@pytest.mark.parametrize(
    "pack",
    [bytes, gzip.compress, lambda data: lzma.compress(data, preset=0), lambda data: bz2.compress(data, 1), zstd],
    ids=["plain", "gzip", "xz", "bzip2", "zstd"],
)
def test_an_error_in_the_middle_of_a_long_log_is_found(lab, pack):
    bars = BAR * ((5 * MIB // 2) // len(BAR))
    write(lab, "job/out.log", pack(bars + labelled(2, ERROR).encode() + bars + labelled(0, TIMEOUT).encode()))
    write(lab, "short.log", ERROR)
    assert lab.json("explain", "job/out.log") == lab.json("explain", "short.log")
    assert lab.cli("report", "job").startswith("Rank 2 ran out of memory")


def test_a_log_larger_than_the_memory_at_hand_is_explained(lab):
    child = lab.start(["vramscope", "explain"], subprocess.PIPE, subprocess.PIPE)
    resource.prlimit(child.pid, resource.RLIMIT_DATA, (48 * MIB, 48 * MIB))
    for _ in range(64):
        child.stdin.write(" " * MIB)
    assert "GiB" in child.communicate(ERROR)[0]


def test_a_check_does_not_pass_beside_a_file_that_cannot_be_read_or_on_a_snapshot_with_no_trace(lab):
    for rank in range(2):
        write(lab, f"job/rank{rank}.pickle.gz", path("gpt2").read_bytes())
    assert "no GPU out-of-memory error" in lab.cli("report", "job", "--max-peak", "9GiB")
    write(lab, "job/rank2.pickle", snapshot(100)[:40])
    assert "1 file could not be read" in lab.cli("report", "job")
    assert "job/rank2.pickle ends too early" in lab.fails("report", "job", "--max-peak", "9GiB")
    write(lab, "job/rank2.pickle", snapshot(100))
    assert "lower bound" in lab.fails("report", "job", "--max-peak", "9GiB")


def test_on_two_hosts_torchruns_own_numbers_give_way_to_the_jobs(lab):
    for rank in range(4):
        text, folder = ERROR if rank == 3 else TIMEOUT, f"logs/none_{'ab'[rank // 2]}/attempt_0/{rank % 2}"
        write(lab, f"{folder}/stderr.log", labelled(rank, text))
        write(lab, f"{folder}/error.json", json.dumps({"message": {"message": text}}))
        write(lab, f"tee/host{'ab'[rank // 2]}{'xy'[rank % 2]}.out", labelled(rank % 2, labelled(rank, text)))
    for folder in ("logs", "tee"):
        assert lab.cli("report", folder).startswith("Rank 3 ran out of memory, and is the only one of 4 ranks")


@pytest.mark.parametrize("others", [["rank3.pickle"], ["rank2.log"]], ids=str)
def test_a_check_fails_if_the_files_show_a_rank_that_has_no_figures(lab, others):
    traced = path("gpt2").read_bytes()
    for rank in range(2):
        write(lab, f"job/rank{rank}.pickle", traced)
    lab.cli("report", "job", "--max-peak", "70GiB")
    for name in others:
        write(lab, f"job/{name}", traced if name.endswith("pickle") else "step 5")
    assert "some of its ranks have no snapshot" in lab.fails("report", "job", "--max-peak", "70GiB")
