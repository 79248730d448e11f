"""`vramscope report`: PyTorch's own figures, the right findings, and files as people have them."""

import gzip
import json
import lzma
import os
import pickle

import pytest
from harness import MIB
from harness.recordings import NOTEBOOKS
from harness.snapshots import FOLDER, loaded, path, report, unpacked, verdicts
from harness.traces import Program, snapshot_of

FIGURES = {"reserved": "reserved", "in_use": "allocated", "peak": "peak_allocated", "cached": "freed_by_empty_cache"}
FINDINGS = {"resnet-leak": [("leak", None, "train.py:11")], "fragmented-oom": [("oom", "fragmentation", None)]}


def figures(device):
    return {ours: device[f"{ours}_bytes"] for ours in FIGURES}


@pytest.mark.parametrize("name", sorted(file.stem for file in FOLDER.glob("*.json")))
def test_the_figures_are_pytorchs_and_the_findings_are_right(lab, name):
    truth, found = json.loads((FOLDER / f"{name}.json").read_text()), lab.json("report", path(name))
    (device,) = found["devices"]
    assert figures(device) == {ours: truth[theirs] for ours, theirs in FIGURES.items()}
    assert device["stranded_bytes"] == truth["reserved"] - truth["allocated"] - truth["freed_by_empty_cache"]
    assert sum(line["size_bytes"] for line in device["peak_lines"]) == truth["peak_allocated"]
    assert verdicts(found)[:1] == FINDINGS.get(name, [])


def test_libtorchs_file_has_no_trace_and_says_so(lab):
    found = lab.json("report", path("libtorch-leak"))
    assert (found["devices"][0]["reserved_bytes"], found["devices"][0]["in_use_bytes"]) == (316_669_952, 314_572_800)
    assert "The snapshot has no trace" in found["notes"][0]


def test_protocols_and_compression_change_nothing(lab):
    snapshot = loaded("fragmented-oom")
    plain = pickle.dumps(snapshot)
    forms = [pickle.dumps(snapshot, protocol) for protocol in (2, 3, 5)]
    forms += [gzip.compress(plain), lzma.compress(plain), gzip.compress(plain[:999]) + gzip.compress(plain[999:])]
    assert [report(lab, form) for form in forms] == [report(lab, plain)] * len(forms)


def without(value, *keys):
    if isinstance(value, dict):
        return {
            key: item if key == "frames" else without(item, *keys) for key, item in value.items() if key not in keys
        }
    return [without(item, *keys) for item in value] if isinstance(value, list) else value


def old_layout(snapshot):
    for block in (block for segment in snapshot["segments"] for block in segment["blocks"]):
        block["history"] = [{"addr": block.pop("address"), "real_size": block["size"], "frames": block.pop("frames")}]
    return without(snapshot, "time_us", "is_expandable", "segment_pool_id", "allocator_settings")


def only(snapshot, keep):
    return snapshot | {"device_traces": [keep(trace) for trace in snapshot["device_traces"]]}


CHANGES = {
    "the old layout": (old_layout, "train.py:11"),
    "few keys": (
        lambda snapshot: without(snapshot, "stream", "device", "allocated_size", "requested_size"),
        "train.py:11",
    ),
    "wrapped": (lambda snapshot: only(snapshot, lambda trace: trace[4000:]), "train.py:11"),
    "one kind of free": (
        lambda snapshot: only(snapshot, lambda trace: [one for one in trace if one["action"] != "free_requested"]),
        "train.py:11",
    ),
    "no stacks": (lambda snapshot: without(snapshot, "frames"), None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_layouts_give_the_same_figures_and_the_leak(lab, change):
    rewrite, line = CHANGES[change]
    whole, found = lab.json("report", path("resnet-leak")), report(lab, rewrite(loaded("resnet-leak")))
    assert figures(found["devices"][0]) == figures(whole["devices"][0])
    assert verdicts(found)[0] == ("leak", None, line)


@pytest.mark.parametrize("name", ["gpt2", "gpt2-expandable"])
def test_sound_training_is_no_leak_wherever_its_trace_begins_and_without_stacks(lab, name):
    snapshot = loaded(name)
    forms = [only(snapshot, lambda trace, lost=lost: trace[lost:]) for lost in range(0, 12600, 900)]
    assert [report(lab, form)["findings"] for form in [*forms, without(snapshot, "frames")]] == [[]] * 15


def test_a_bare_list_and_several_devices(lab):
    first, second = loaded("gpt2"), loaded("fragmented-oom")
    assert report(lab, first["segments"])["devices"][0]["in_use_bytes"] == 1_565_669_376
    segments = first["segments"] + [segment | {"device": 2} for segment in second["segments"]]
    both = {"segments": segments, "device_traces": [first["device_traces"][0], [], second["device_traces"][0]]}
    found = report(lab, both)
    assert [(device["device"], device["peak_bytes"]) for device in found["devices"]] == [
        (0, 3_994_146_816),
        (2, 4096 * MIB),
    ]
    assert [finding["device"] for finding in found["findings"]] == [2]
    assert report(lab, both, "--device", 0)["findings"] == []
    assert "GPU 2: A request for 512 MiB was refused" in lab.cli("report", "any name")
    assert lab.cli("report", "any name", "--device", 2, "--against", path("gpt2"), "--html", "-").startswith(
        "<!DOCTYPE"
    )


def test_a_file_that_lacks_what_figures_rest_on_says_so(lab):
    snapshot = loaded("resnet-leak")
    assert "have no addresses" in report(lab, without(snapshot, "address"))["notes"][0]
    found = report(lab, without(snapshot, "segments"))
    assert ("has no segments" in found["notes"][0], verdicts(found)[0]) == (True, ("leak", None, "train.py:11"))


def test_blocks_that_do_not_add_up_are_remarked_on(lab):
    segment = {"total_size": 20 * MIB, "blocks": [{"size": MIB, "state": "active_allocated"}]}
    assert "do not add up" in report(lab, [segment])["notes"][0]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


REFUSALS = {
    "is empty": lambda: b"",
    "is not a recording or a snapshot": lambda: b"PK\x03\x04 a checkpoint",
    "ends too early": lambda: unpacked("gpt2")[:500_000],
    "Copy it again": lambda: lzma.compress(unpacked("gpt2"))[:9000],
    "Nothing was run": lambda: pickle.dumps({"segments": [Trap()]}),
    "nested more than 32 deep": lambda: b"\x80\x04" + b"]" * 9999 + b"a" * 9998 + b".",
    "contains no segments": lambda: pickle.dumps({"weights": [1.5]}),
    "expands to far more": lambda: gzip.compress(b"\x80\x04" + b"N" * 2**26, 1),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_bad_file_is_refused_with_the_cause(lab, cause):
    (lab.folder / "file").write_bytes(REFUSALS[cause]())
    assert cause in lab.fails("report", "file")
    assert cause in lab.fails("open", "file")
    assert cause in lab.serve().http.post("snapshots", content=REFUSALS[cause]()).json()["detail"]
    assert not (lab.folder / "ran").exists()


def test_a_file_past_the_limit_is_refused_unread(lab):
    with (lab.folder / "huge").open("wb") as file:
        file.truncate(5 * 2**30)
    assert "over the limit of 4.0 GiB" in lab.fails("report", "huge")


def test_flags_fail_a_ci_job(lab):
    assert "There is a leak" in lab.fails("report", path("resnet-leak"), "--fail-on-leak")
    assert "is 3.7 GiB, over the --max-peak of 3.5 GiB" in lab.fails("report", path("gpt2"), "--max-peak", "3.5GiB")
    both = lab.fails("report", "--html", path("resnet-leak"), "--fail-on-leak", "--max-peak", "1GiB")
    assert all(part in both for part in ("Wrote resnet-leak", "There is a leak", "over the --max-peak"))
    assert "No leak" in lab.cli("report", path("gpt2"), "--fail-on-leak", "--max-peak", 3_994_146_816)


@pytest.mark.parametrize("flags", [["--fail-on-leak"], ["--max-peak", "9GiB"]])
def test_a_check_does_not_pass_on_a_file_that_cannot_tell(lab, flags):
    assert "has no trace" in lab.fails("report", path("libtorch-leak"), *flags)


def test_a_folder_and_a_full_disk_are_named(lab):
    (lab.folder / "empty").mkdir()
    assert "No file in empty is a snapshot" in lab.fails("report", "empty")
    with open("/dev/full", "w") as full:
        assert lab.start(["vramscope", "report", path("gpt2"), "--json"], stdout=full).wait() == 1


def test_two_snapshots_are_compared_by_line(lab):
    changes = lab.json("report", path("resnet-leak"), "--against", path("libtorch-leak"))["changes"]
    assert changes[0]["line"].startswith("train.py:11")
    (before,) = lab.json("report", path("libtorch-leak"))["devices"]
    assert sum(one["change_bytes"] for one in changes) == 5_921_219_584 - before["in_use_bytes"]
    assert "No line differs" in lab.cli("report", path("gpt2"), "--against", path("gpt2"))


def test_a_recording_is_reported_too(lab):
    found = lab.json("report", NOTEBOOKS)
    last = lab.serve(NOTEBOOKS, "--no-browser", command="open").get("processes")["processes"]
    (device,) = found["devices"]
    assert device["in_use_bytes"] == sum(process["memory"][0]["in_use_bytes"] or 0 for process in last)
    assert device["peak_bytes"] > 30 * 2**30 > device["in_use_bytes"]


def test_a_recording_with_no_gpu_memory_says_so(no_gpu):
    no_gpu.cli("record", "idle.jsonl", "--duration", "300ms")
    assert "No process held GPU memory" in no_gpu.cli("report", "idle.jsonl")


@pytest.mark.parametrize("content", [b"\x80\x04 a snapshot", b"<!DOCTYPE html><title>my page</title>"])
def test_html_overwrites_only_its_own_reports(lab, content):
    (lab.folder / "other").write_bytes(content)
    assert "not one of vramscope's reports" in lab.fails("report", "--html", "other", path("fragmented-oom"))
    assert (lab.folder / "other").read_bytes() == content
    for _ in range(2):
        lab.cli("report", path("fragmented-oom"), "--html", "page.html")


def test_a_check_with_no_evidence_does_not_pass(lab):
    program = Program()
    program.allocate(20, 1)
    for content, flags, cause in [
        (snapshot_of(program.events), ["--fail-on-leak"], "three rounds"),
        ({"segments": [], "device_traces": []}, ["--max-peak", "1GiB"], "nothing to check"),
    ]:
        (lab.folder / "file").write_bytes(pickle.dumps(content))
        assert cause in lab.fails("report", "file", *flags)
        assert "No leak" not in lab.cli("report", "file")


def test_snapshots_with_no_stacks_are_compared_by_their_totals(lab):
    for name, size in [("before", 2**30), ("after", 5 * 2**30)]:
        segment = {"address": 2**40, "total_size": size, "blocks": [{"size": size, "state": "active_allocated"}]}
        (lab.folder / name).write_bytes(pickle.dumps({"segments": [segment]}))
    (change,) = lab.json("report", "after", "--against", "before")["changes"]
    assert (change["line"], change["change_bytes"]) == (None, 4 * 2**30)


def test_a_recordings_peak_counts_unclaimed_memory_and_a_short_one_cannot_rule_out_a_leak(standin):
    standin.cli("record", "empty", "--duration", "0.3s")
    assert "nothing to check" in standin.fails("report", "empty", "--max-peak", "1GiB")
    standin.script("import raw_cuda as cuda; cuda.start(); cuda.allocate(2048)")
    standin.cli("record", "raw", "--duration", "1s")
    assert "is 2.0 GiB, over" in standin.fails("report", "raw", "--max-peak", "1GiB")
    assert "is at least 2.0 GiB, including memory outside allocators" in standin.cli("report", "raw")
    assert "lower bound" in standin.fails("report", "raw", "--max-peak", "3GiB")
    assert "too short" in standin.fails("report", "raw", "--fail-on-leak")


def test_a_trace_tells_what_its_peak_was_for_and_what_has_no_line(lab):
    (device,) = lab.json("report", path("gpt2"))["devices"]
    parts, weights = device["peak_parts"], 4 * 124_439_808
    assert sum(parts.values()) == device["peak_bytes"]
    assert parts["parameters_bytes"] == pytest.approx(weights, rel=0.01)
    assert parts["optimizer_bytes"] == pytest.approx(2 * weights, rel=0.01)
    assert {line.get("source") for line in device["peak_lines"] if line["line"] is None} == {"backward_pass"}
    assert (device["phases"][0]["name"], device["phases"][0]["count"]) == ("Optimizer.step#AdamW.step", 4)
    # As a ring would leave it.
    snapshot = pickle.loads(gzip.decompress(path("gpt2").read_bytes()))
    del snapshot["device_traces"][0][:9000]
    (lab.folder / "ring.pickle").write_bytes(pickle.dumps(snapshot))
    text = lab.cli("report", "ring.pickle")
    assert "Allocated by a backward pass" in text
    assert "Allocated before the trace began" in text
    assert "No line" not in text
