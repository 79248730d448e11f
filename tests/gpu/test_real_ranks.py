"""Jobs of two real NCCL ranks on one GPU. No rank is ever parked."""

import json

import pytest
from harness import MIB, until
from harness.advice import commands_in
from harness.real_ranks import Job


@pytest.mark.parametrize("way", ["ddp", "fsdp", "pipeline"])
def test_a_job_that_is_searched_and_acted_on_trains_as_an_untouched_one(gpu, way):
    alone, job = Job(gpu, way, watched=False), Job(gpu, way).go_on()
    for rank in (0, 1):
        (group,) = [one for one in gpu.holders(job.pid(rank), 0) if one["kind"] == "resource"]
        assert (group["name"], gpu.listed(job.pid(rank))["rank"]) == ("default process group (ranks 0, 1)", rank)
        assert gpu.json("reclaim", job.pid(rank), "--yes")["freed_bytes"] > 0
    acted = job.go_on().finish()
    untouched = alone.go_on(len(acted[0]) - len(alone.steps())).finish()
    assert acted == [digests[: len(acted[0])] for digests in untouched]


def test_a_rank_that_has_posted_a_receive_is_left_alone_since_emptying_its_cache_hangs_the_job(gpu):
    job = Job(gpu, "overlapped").go_on()
    (job.folder / "overlap").touch()
    pid = job.go_on().pid(0)
    assert {words[0] for words in commands_in(gpu.cli("holders", pid))} <= {"owners"}
    assert "can hang all of them" in gpu.fails("empty-cache", pid)
    report = gpu.json("cleanup", "--pid", pid, "--up-to", "reclaim", "--idle", "1s", "--yes")
    assert (report["steps"], [one["pid"] for one in report["spared"]]) == ([], [pid])
    job.go_on().finish()


GROUPS = """
import json, vramscope
sizes = lambda: {one["id"]: one["retained_bytes"] for one in vramscope.holders() if one["kind"] == "resource"}
before, extra = sizes(), dist.new_group()
dist.all_reduce(torch.ones(9, device="cuda"), group=extra); torch.cuda.synchronize(); vramscope.empty_cache()
both, report = sizes(), vramscope.drop("resource:group-2")
Path(f"groups-{RANK}").write_text(json.dumps([before, both, sizes(), report]))
"""


def test_each_group_has_its_buffers_and_dropping_one_leaves_the_other_working(gpu):
    job = Job(gpu, "ddp").go_on()
    (job.folder / "ready").write_text(GROUPS)
    (job.folder / "ready").rename(job.folder / "commands")
    until(lambda: all((job.folder / f"done-{rank}").exists() for rank in (0, 1)), 100)
    for rank in (0, 1):
        before, both, after, report = json.loads((job.folder / f"groups-{rank}").read_text())
        (size,) = before.values()
        assert size >= 8 * MIB and (both, after) == (before | {"resource:group-2": size}, before)
        assert report["steps"][-1]["freed_bytes"] == report["steps"][-1]["predicted_bytes"] == size
        assert "other ranks would hang" in report["losses"][0]["what"]
    job.go_on().finish()


def test_the_peak_that_is_predicted_for_sharding_is_that_of_real_ranks(gpu):
    whole, sharded = Job(gpu, "plain", ranks=1), Job(gpu, "fsdp", watched=False)
    found = gpu.json("peak", whole.go_on().pid(0))
    (predicted,) = [one for one in found["what_if"] if one["ranks"] == 2]
    peak = int(sharded.go_on().steps()[-1][0])
    print(peak, {name: predicted[name] for name in ("low_bytes", "peak_bytes", "high_bytes")})
    assert predicted["low_bytes"] <= peak <= predicted["high_bytes"]
    whole.finish(), sharded.finish()


@pytest.mark.parametrize("way", ["leaking", "overlapped"])
def test_a_swap_in_both_ranks_changes_no_weight_and_hangs_nothing(gpu, way):
    alone, job = Job(gpu, way, watched=False), Job(gpu, way).go_on()
    (job.folder / "overlap").touch()
    for rank in (0, 1):
        pid = job.go_on().pid(rank)
        name = commands_in(gpu.cli("holders", pid))[0][-1] if way == "leaking" else "optimizer.state"
        report = gpu.json("swap", pid, name, "--yes")
        assert report["freed_bytes"] == report["predicted_bytes"] >= 64 * MIB
        assert name == "kept" or way != "leaking"
    acted = job.go_on().finish()
    untouched = alone.go_on(len(acted[0]) - len(alone.steps())).finish()
    assert acted == [digests[: len(acted[0])] for digests in untouched]
