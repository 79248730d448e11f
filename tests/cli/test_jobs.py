"""A job of many ranks: its files side by side, `run --record` under real torchrun, and its group in lists."""

import pickle
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from harness import MIB, free_port, until
from harness.oom_messages import MESSAGES, TRACEBACK
from harness.parts import PROGRAMS
from harness.recordings import last_ledgers
from harness.snapshots import loaded, path
from playwright.sync_api import expect

RANK = """import os, signal, time, raw_cuda as cuda
cuda.start(); cuda.churn(cuda.pool(), 640 if os.environ["RANK"] == "1" else 64)
while not os.path.exists("stop"): time.sleep(0.1)
if os.environ["RANK"] == "1": raise MemoryError("cuMemAlloc failed: out of memory")
signal.pause()
"""


def stop_ranks(lab):
    """Lets rank 1 fail, once every rank's memory has been recorded."""

    def recorded():
        ledgers = last_ledgers(*lab.folder.glob("memory/*/recording-*")).values()
        return sorted(ledger["in_use_bytes"] // MIB for ledger in ledgers if ledger["in_use_bytes"])

    until(lambda: recorded() == [64, 64, 640], 60)
    (lab.folder / "stop").touch()


def write_ranks(lab):
    """Rank 2 has one more block than the others, and ran out while they waited."""
    (folder := lab.folder / "job").mkdir()
    for rank in range(4):
        snapshot = dict(loaded("gpt2"))
        if rank == 2:
            frames = [{"filename": "train.py", "line": 77, "name": "log_images"}]
            block = {"size": 2**30, "state": "active_allocated", "frames": frames}
            snapshot["segments"] = [*snapshot["segments"], {"address": 2**50, "total_size": 2**30, "blocks": [block]}]
        (folder / f"snapshot-v2-rank{rank}.pickle").write_bytes(pickle.dumps(snapshot))
        error = MESSAGES["2.4"][0] if rank == 2 else "Watchdog caught collective operation timeout"
        (folder / f"rank{rank}.err").write_text(TRACEBACK.format(error))
    (folder / "checkpoint.bin").write_bytes(bytes(range(256)))


def test_a_folder_tells_which_rank_failed_and_by_which_line_it_differs(lab):
    write_ranks(lab)
    found = lab.json("report", "job")
    assert [(one["rank"], len(one["files"])) for one in found["ranks"]] == [(rank, 2) for rank in range(4)]
    assert [one["failure"]["cause"] for one in found["ranks"]] == [
        "not_memory",
        "not_memory",
        "live_data",
        "not_memory",
    ]
    difference = {"change_bytes": 1024 * MIB, "what": "train.py:77 in log_images", "what_change_bytes": 1024 * MIB}
    assert (found["first_failure"], [one["difference"] for one in found["ranks"]]) == (
        2,
        [None, None, difference, None],
    )
    assert lab.cli("report", "job", "--html").startswith("Rank 2 ran out of memory, and is the only one of 4 ranks")
    assert "log_images" in (lab.folder / "ranks.html").read_text()
    assert "rank2.pickle" in lab.fails("report", "job", "--max-peak", "4GiB")


def test_errors_with_no_times_are_not_put_in_order_and_a_broken_file_is_a_row(lab):
    for name in ("out.0.log", "out.10.log"):
        (lab.folder / name).write_text(MESSAGES["2.4"][0])
    (lab.folder / "out.4.log").write_bytes(path("gpt2").read_bytes()[:999])
    (lab.folder / "out.5.log").write_text("step 100, loss 2.1")
    found = lab.json("report", "out.10.log", "out.0.log", "out.4.log", "out.5.log")
    assert ([one["rank"] for one in found["ranks"]], found["first_failure"]) == ([0, 4, 5, 10], None)
    assert found["ranks"][2]["problem"] == "This rank's file contains no out-of-memory error."
    assert "ends too early" in found["ranks"][1]["problem"]


def test_the_page_lists_the_ranks_and_opens_the_odd_one(lab, page):
    write_ranks(lab)
    page.goto(lab.serve("job", "--no-browser", command="open").link)
    page.get_by_role("row").filter(has_text="Failed first").get_by_role("link").click()
    expect(page.locator(".lines")).to_contain_text("train.py:77")
    page.locator(".brand").click()
    expect(page.locator(".ranks")).to_contain_text("Rank 2 ran out of memory")


def test_torchrun_is_recorded_with_no_server_and_its_ranks_are_one_job(standin, page):
    (standin.folder / "train.py").write_text(RANK)
    stranger = standin.script("import raw_cuda as cuda; cuda.start()")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", f"--master-port={free_port()}"]
    command = ["vramscope", "run", "--record", "memory", "--", *launcher, "train.py"]
    job = standin.start(command, stderr=subprocess.PIPE, PYTHONPATH=str(PROGRAMS))
    standin.stops.append(job.terminate)
    until(lambda: "(3 ranks):" in standin.cli("ps"), 90)
    assert standin.listed(job.pid)["command"].endswith("train.py")
    page.goto(standin.serve().link)
    expect(page.get_by_role("row").filter(has_text="torchrun job at")).to_contain_text("3 ranks")
    stop_ranks(standin)
    assert "vramscope: Rank 1 ran out of memory, and is the only one of 3 ranks" in job.communicate()[1]
    assert job.returncode == 1
    found = standin.json("report", "memory")
    assert [(one["rank"], one["peak_bytes"] // MIB) for one in found["ranks"]] == [(0, 64), (1, 640), (2, 64)]
    assert found["ranks"][1]["difference"]["change_bytes"] == 576 * MIB
    assert stranger.pid not in [one["pid"] for one in found["ranks"]]


def test_the_recorder_is_no_child_of_the_command(standin):
    code = "import os\ntry: os.wait()\nexcept ChildProcessError: print(os.getpid())"
    job = standin.command("run", "--record", "a/it's b", "--", sys.executable, "-c", code)
    output, errors = job.communicate(timeout=30)
    assert shlex.split(errors.split("`")[1]) == ["vramscope", "report", str(standin.folder / "a/it's b")]
    assert (int(output), "No process was seen" in errors) == (job.pid, True)


def test_with_a_recorder_for_each_task_few_speak_and_none_takes_its_rank_for_the_job(standin):
    """The variables are those of `srun -n3`."""
    (standin.folder / "train.py").write_text(RANK.replace('"RANK"', '"SLURM_PROCID"'))
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "3", "PYTHONPATH": str(PROGRAMS)}
    command = ["run", "--record", "memory", "--", sys.executable, "train.py"]
    tasks = [standin.command(*command, SLURM_PROCID=rank, **step) for rank in "012"]
    until(lambda: "Slurm job 7.0 (3 ranks):" in standin.cli("ps"), 90)
    stop_ranks(standin)
    failed = tasks[1].communicate()[1]
    assert "vramscope: Rank 1 ran out of memory. The job has at least 3 ranks, but some have no figures here." in failed
    _, command, evidence = shlex.split(re.search(r"`([^`]*)` shows the evidence", failed)[1])
    assert standin.serve(evidence, "--no-browser", command=command).get("recording")
    assert "Failed first" not in standin.cli("report", Path(evidence).parent.parent)
    tasks[0].terminate(), tasks[2].terminate()
    assert "shows the ranks of all hosts" in tasks[0].communicate()[1]
    assert tasks[2].communicate()[1] == ""
    found = standin.json("report", "memory")
    assert (len(found["ranks"]), found["first_failure"], found["whole_size"]) == (3, 1, None)


def test_a_recorder_in_front_of_srun_says_where_it_belongs_and_the_job_runs(standin):
    (standin.folder / "srun").symlink_to(shutil.which("echo"))
    output, errors = standin.command("run", "--record", "memory", "--", "./srun", "ran").communicate(timeout=30)
    assert (output, "after srun and its options" in errors) == ("ran\n", True)
