"""Machines of other shapes, which the stand-in driver takes on: MIG, unified memory, WSL and other drivers."""

import time

import psutil
import pytest
from harness import MIB, until
from harness.lab import rows
from harness.wire import ask, connect

START = "import raw_cuda as cuda; cuda.start()\n"
SECOND_INSTANCE = "MIG-a7a7a7a7-a7a7-a7a7-a7a7-a7a7a7a7a7a7"
# A library that says what it is told to.
LIBRARY = """
from vramscope._adapters import ADAPTERS, base
class Pond(base.Adapter):
    name, needs, said, asked = "pond", "raw_cuda", {}, 0
    def usage(self, ordinal):
        Pond.asked += 1
        return base.Usage(self.name, **Pond.said) if Pond.said else None
ADAPTERS.append(Pond())
"""


def shape(lab, *names):
    for name in names:
        (lab.folder / "driver" / name).touch()


@pytest.mark.parametrize("rights", [(), ("privileged",)])
def test_each_mig_instance_is_a_device_with_its_processes(standin, rights):
    shape(standin, "mig", "instances", *rights)
    first = standin.script(START + "cuda.allocate(10)")
    second = standin.script(START + "cuda.churn(cuda.pool(), -64)", CUDA_VISIBLE_DEVICES=SECOND_INSTANCE)
    devices = {one["device"]: one for one in standin.serve().get("devices")["devices"]}
    assert {index: one.get("parent") for index, one in devices.items()} == {0: None, 1: None, 100: 0, 102: 0}
    assert [devices[index]["unattributed_bytes"] for index in (0, 100, 102)] == [None, 9 * MIB, 9 * MIB]
    assert devices[102]["total_bytes"] == 8192 * MIB
    for script, index, figures in ((first, 100, [0, 0, 0, 10, 518]), (second, 102, [0, 64, 0, 0, 518])):
        ledger = standin.ledger(script.pid)
        assert (ledger["device"], rows(ledger)) == (index, [mib * MIB for mib in figures])
    assert "(part of GPU 0)" in standin.cli("ps")
    for typed in (102, SECOND_INSTANCE.lower()[:14]):
        assert [one["pid"] for one in standin.json("ps", "--device", typed)["processes"]] == [second.pid]
    report = standin.json("empty-cache", second.pid, "--device", 102)
    assert (report["freed_bytes"], report["measured_by"]) == (64 * MIB, "nvml")
    assert "MIG" in standin.fails("park", first.pid, "--yes")
    # The whole GPU has that much free, and neither instance has.
    for visible in ("0", SECOND_INSTANCE):
        standin.fails("cleanup", "--need", "10GiB", "--dry-run", CUDA_VISIBLE_DEVICES=visible)
        standin.cli("cleanup", "--need", "7GiB", "--dry-run", CUDA_VISIBLE_DEVICES=visible)
    standin.fails("cleanup", "--need", "10GiB", "--dry-run", "--device", 0)


def test_a_server_follows_a_gpu_that_is_split_while_it_runs(standin):
    server = standin.serve()
    indexes = lambda: [one["device"] for one in server.get("devices")["devices"]]  # noqa: E731
    until(lambda: indexes() == [0, 1])
    shape(standin, "mig", "instances")
    until(lambda: indexes() == [0, 1, 100, 102])
    for name in ("mig", "instances"):
        (standin.folder / "driver" / name).unlink()
    until(lambda: indexes() == [0, 1])


@pytest.mark.parametrize("lists", [True, False], ids=["GB10", "Jetson"])
def test_a_gpu_that_uses_the_hosts_ram_has_the_hosts_figures(standin, lists):
    shape(standin, "unified", *([] if lists else ["no-list"]))
    script = standin.script(START + "cuda.churn(cuda.pool(), -64)")
    device = standin.serve().get("devices")["devices"][0]
    assert (device["total_bytes"], device["shares_host_ram"]) == (psutil.virtual_memory().total, True)
    assert device["unattributed_bytes"] is None
    ledger = standin.ledger(script.pid)
    assert (ledger["total_bytes"], ledger["cached_bytes"]) == (582 * MIB if lists else None, 64 * MIB)
    assert "host's RAM" in standin.cli("ps")
    assert "would free nothing" in standin.fails("park", script.pid, "--yes")
    assert standin.json("empty-cache", script.pid)["freed_bytes"] == 64 * MIB


@pytest.mark.parametrize("lack", ["no-figures", "no-list"])
def test_under_wsl_the_rows_show_and_park_gives_the_true_reason(standin, lack):
    shape(standin, lack)
    script = standin.script(START + "cuda.allocate(10)")
    assert "no figure" in standin.fails("park", script.pid, "--yes")
    script.run("import ctypes, shutil; ctypes.CDLL(shutil.copy('driver/libcuda.so.1', './libdxcore.so'))")
    assert rows(standin.ledger(script.pid)) == [0, 0, 0, 10 * MIB, None]
    assert "WSL" in standin.fails("park", script.pid, "--yes")
    killed = standin.json("kill", script.pid, "--yes")
    assert (killed["predicted_bytes"], killed["freed_bytes"]) == (None, None)


@pytest.mark.parametrize("version", ["535.43.02", "535.86.10", "535.98"])
def test_every_process_is_listed_by_a_driver_whose_newer_list_has_longer_entries(standin, version):
    (standin.folder / "driver/version").write_text(version)
    scripts = {standin.script(START + f"cuda.allocate({mib})", probe=False).pid: mib for mib in (2, 4, 6)}
    listed = {one["pid"]: one["memory"][0]["total_bytes"] // MIB - 518 for one in standin.json("ps")["processes"]}
    assert listed == scripts


SLEEP = """
from ctypes import c_uint32, c_uint64
at = cuda.made("cuMemAddressReserve", c_uint64(mib * 2**20))
memory = cuda.made("cuMemCreate", c_uint64(mib * 2**20), (c_uint32 * 8)(1, 0, 1))
for call in ("cuMemMap", "cuMemUnmap"): cuda.call(call, at, c_uint64(mib * 2**20), c_uint64(0), memory)
"""
EXCESSES = {
    "managed memory": "import ctypes; cuda.made('cuMemAllocManaged', ctypes.c_uint64(mib * 2**20))",
    "not on the GPU": SLEEP,
    "counted twice": "cuda.churn(cuda.pool(), mib)",
}


@pytest.mark.parametrize("mib", [128, 4096])
@pytest.mark.parametrize("name", EXCESSES)
def test_what_a_library_counts_beyond_nvml_is_named_and_the_rows_still_show(standin, name, mib):
    script = standin.script(f"{START}{LIBRARY}mib = {mib}; cuda.allocate(10)\n{EXCESSES[name]}")
    script.run("Pond.said = dict(reserved=(mib + 10) * 2**20, in_use=mib * 2**20, arena='')")
    ledger = standin.ledger(script.pid)
    assert (ledger["excess"]["size_bytes"], ledger["context_bytes"]) == (mib * MIB, 518 * MIB)
    assert sum(rows(ledger)) == ledger["total_bytes"] + mib * MIB
    for said in (ledger["excess"]["reason"], standin.cli("ps"), standin.cli("empty-cache", script.pid, "--dry-run")):
        assert "pond counts" in said and name in said
    assert standin.json("holders", script.pid)["in_use_bytes"] == mib * MIB
    script.run("Pond.said = dict(reserved=10 * 2**20, in_use=0)")
    assert "excess" not in standin.ledger(script.pid)


def test_a_pool_that_says_that_it_is_over_a_driver_pool_is_counted_once(standin):
    script = standin.script(START + LIBRARY + "cuda.churn(cuda.pool(), 1024)")
    script.run("Pond.said = dict(reserved=2**30, in_use=2**28, stranded=3 * 2**28, pooled=True, arena='')")
    ledger = standin.ledger(script.pid)
    assert (rows(ledger), ledger.get("excess")) == ([256 * MIB, 0, 768 * MIB, 0, 518 * MIB], None)


def test_a_busy_program_is_asked_seldom_and_at_once_when_nvml_moves(standin):
    script = standin.script(START + LIBRARY + "cuda.allocate(64); Pond.said = dict(reserved=2**26, in_use=0)")
    script.run("import threading; threading.Thread(target=lambda: [0 for _ in iter(int, 1) if 0], daemon=True).start()")
    process, was_starved = psutil.Process(script.pid), []
    with connect(standin, script.pid) as link:

        def read():
            totals = [[standin_uuid, standin.nvml(script.pid)]]
            # The probe judges how busy a program is over 50 ms or more.
            started, used = time.monotonic(), process.cpu_times().user
            until(lambda: process.cpu_times().user > used + 0.06)
            answer = ask(link, "read", totals=totals, is_first=False, leaks=[])
            # On a loaded machine, the program can get so little of a core that the probe takes it for idle.
            was_starved.append(time.monotonic() - started > 0.4)
            return answer["readings"][0][0]["shares"][0]

        standin_uuid = standin.ledger(script.pid)["uuid"]
        for _ in range(3):
            read()
        before = script.value("Pond.asked")
        was_starved.clear()
        for _ in range(30):
            read()
        assert script.value("Pond.asked") - before < 10 + sum(was_starved)
        script.run("cuda.allocate(64); Pond.said = dict(reserved=2**27, in_use=2**27)")
        assert read()["in_use_bytes"] == 128 * MIB


def test_an_adapter_gives_up_only_the_part_that_fails(standin):
    script = standin.script(START + LIBRARY + "cuda.allocate(64); Pond.said = dict(reserved=2**26, in_use=2**26)")
    script.run("Pond.array_types = lambda self: 1 / 0")
    assert "arrays of pond are missing" in standin.json("holders", script.pid)["incomplete"]
    assert standin.ledger(script.pid)["in_use_bytes"] == 64 * MIB
    assert "ZeroDivisionError" in standin.cli("doctor")


@pytest.mark.parametrize("library", ["pond", "guest"])
def test_arrays_in_an_arena_over_a_driver_pool_are_apart_and_free_nothing(standin, library):
    code = f"""
from ctypes import c_uint64
arena = cuda.made("cuMemAllocFromPoolAsync", c_uint64(2**30), cuda.pool(), None).value
class Array:
    def __init__(self, at): self.address = arena + at * 2**27
Pond.array_types = lambda self: [Array]
Pond.describe = lambda self, array: (base.Buffer({library!r}, 0, array.address, 2**27, 2**27, (1,), "uint8"), [])
Pond.said = dict(reserved=2**30, in_use=2**28, stranded=3 * 2**28, pooled=True, arena="")
gone, kept = Array(0), Array(1)
"""
    script = standin.script(START + LIBRARY + code)
    assert [one["path"] for one in standin.holders(script.pid, "0")] == ["gone", "kept"]
    assert standin.json("drop", script.pid, "gone", "--dry-run")["predicted_bytes"] == 0


def test_a_library_with_no_segments_does_not_pay_for_anothers_dear_ones(standin):
    code = """
import itertools, time
class Dear(base.Adapter):
    name, needs, activity, asked = "dear", "raw_cuda", itertools.count(), 0
    def usage(self, ordinal): return base.Usage(self.name, 2**21, 2**21, activity=next(Dear.activity))
    def segments(self, ordinal, insist):
        Dear.asked, end = Dear.asked + 1, time.thread_time() + 0.01
        while time.thread_time() < end: pass
        return []
ADAPTERS.insert(0, Dear())
cuda.allocate(66); Pond.said = dict(reserved=2**26, in_use=0)
"""
    script, server = standin.script(START + LIBRARY + code), standin.serve()
    server.process_of(script.pid)
    until(lambda: script.value("Pond.asked") > 30)
    assert script.value("Dear.asked") <= 3
