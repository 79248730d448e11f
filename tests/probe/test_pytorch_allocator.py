"""PyTorch's own CUDA allocator, of whichever version is installed. With no GPU it runs on the stand-in runtime."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from harness import MIB, until
from harness.lab import rows
from harness.owners import assert_all_is_named
from harness.skips import needs_cuda_build, needs_version
from harness.wire import ask, connect

TORCH = Path(importlib.util.find_spec("torch").origin).parent
VERSION = tuple(int(part) for part in importlib.metadata.version("torch").split(".")[:2])
pytestmark = needs_cuda_build()
SETUP = "import torch, time\ndef take(mib): return torch.empty(mib * 2**20, dtype=torch.uint8, device='cuda')\n"


def since(*version):
    return needs_version(version <= VERSION, f"this PyTorch is older than {'.'.join(map(str, version))}")


def adapter_check(gpu, pid):
    (check,) = [check for check in gpu.json("doctor")["checks"] if check["check"] == f"PID {pid} pytorch"]
    return check


def test_the_ledger_map_holders_and_actions_agree_with_pytorch(gpu, cuda):
    script = gpu.script(SETUP + "kept, gone, small = take(100), take(60), take(3); take(200)", **cuda)
    ledger = gpu.ledger(script.pid)
    assert rows(ledger)[:4] == [163 * MIB, 200 * MIB, 17 * MIB, 0]
    assert sum(rows(ledger)) == ledger["total_bytes"] == gpu.nvml(script.pid)
    assert adapter_check(gpu, script.pid)["works"]
    holders = gpu.holders(script.pid, "0")
    assert [(one["path"], one["retained_bytes"] // MIB) for one in holders] == [
        ("kept", 100),
        ("gone", 60),
        ("small", 3),
    ]
    assert all(one["offloadable"] for one in holders)
    script.run("import vramscope")
    for call, freed in (("drop('gone')", 260), ("reclaim()", 0)):
        report = script.value(f"vramscope.{call}")
        assert report["predicted_bytes"] == report["freed_bytes"] == freed * MIB
        assert [step for step in report["steps"] if step["skipped"]] == []
    assert script.value("[torch.cuda.memory_allocated(), take(1).numel()]") == [103 * MIB, MIB]


def test_counters_are_read_without_asking_pytorch(gpu, cuda):
    script = gpu.script(SETUP + "kept = [take(100)]; take(200)", **cuda)
    gpu.ledger(script.pid)
    direct = "sys.modules['vramscope._adapters']._TORCH.counters.read(0)[1]"
    script.run("import sys; kept += [take(30), take(1)]")
    found, said = script.value(direct), script.value("torch.cuda.memory_stats_as_nested_dict()")
    assert found == {name: {"all": said[name]["all"]} for name in found}
    assert len(found) == 8


def test_counters_that_cannot_be_found_are_asked_for_and_doctor_says_so(gpu, cuda):
    script = gpu.script("import vramscope._native as native; native.find_counters = lambda *_: None", **cuda)
    script.run(SETUP + "kept = take(100)")
    assert gpu.ledger(script.pid)["in_use_bytes"] == 100 * MIB
    assert "not found in memory" in adapter_check(gpu, script.pid)["detail"]


@pytest.mark.parametrize(
    ("settings", "page"), [("", 20), pytest.param(",large_segment_size_mb:64", 64, marks=since(2, 11))]
)
def test_cached_is_what_an_expandable_segment_returns(gpu, cuda, settings, page):
    environment = cuda | {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:True{settings}"}
    script = gpu.script(SETUP + "first, hole, last = take(30), take(200), take(30); del hole", **environment)
    cached = (230 // page - -(-30 // page)) * page * MIB
    ledger = gpu.ledger(script.pid)
    assert (ledger["cached_bytes"], ledger.get("excess")) == (cached, None)
    script.run("torch.cuda.memory._dump_snapshot('saved.pickle')")
    assert gpu.json("report", "saved.pickle")["devices"][0]["cached_bytes"] == cached
    assert gpu.json("empty-cache", script.pid)["freed_bytes"] == cached


def test_a_saved_activation_is_no_workspace(gpu, cuda):
    code = """
class Saving(torch.autograd.Function):
    @staticmethod
    def forward(context, value): context.save_for_backward(take(32), take(1)); return value + 1
loss = Saving.apply(torch.ones(1, requires_grad=True))
"""
    script = gpu.script(SETUP + code, **cuda)
    holders = gpu.holders(script.pid, "0")
    assert [(one["path"], one["retained_bytes"]) for one in holders] == [("loss → autograd graph", 33 * MIB)]


@pytest.mark.parametrize("config", ["", ":4096:2"])
def test_a_block_is_a_workspace_only_where_one_has_its_size(gpu, cuda, config):
    environment = cuda | ({"CUBLAS_WORKSPACE_CONFIG": config} if config else {})
    script = gpu.script(SETUP + "torch.cuda.caching_allocator_alloc(32 * 2**20)", **environment)
    kind = "no_object" if config or VERSION >= (2, 15) else "workspace"
    assert [one["kind"] for one in gpu.holders(script.pid, "0")] == [kind]


def test_a_pluggable_allocator_costs_only_the_counters(gpu, cuda):
    (gpu.folder / "plain.c").write_text("""
int cuMemAlloc_v2(void **, unsigned long), cuMemFree_v2(void *);
void *take(long bytes) { void *address = 0; cuMemAlloc_v2(&address, bytes); return address; }
void give(void *address) { cuMemFree_v2(address); }
""")
    subprocess.run(["cc", "-shared", "-fPIC", "plain.c", "-o", "plain.so"], cwd=gpu.folder, check=True)
    script = gpu.script("import ctypes; ctypes.CDLL('libcuda.so.1', ctypes.RTLD_GLOBAL)\n" + SETUP, **cuda)
    script.run("torch.cuda.change_current_allocator(torch.cuda.CUDAPluggableAllocator('./plain.so', 'take', 'give'))")
    script.run("torch.cuda.mem_get_info(); kept, gone, on_host = take(100), take(60), torch.ones(2**20)")
    assert gpu.ledger(script.pid)["unclaimed_bytes"] == 160 * MIB
    assert "pluggable allocator" in adapter_check(gpu, script.pid)["detail"]
    assert [one["path"] for one in gpu.holders(script.pid, "0")] == ["kept", "gone"]
    assert gpu.holders(script.pid)[0]["path"] == "on_host"
    assert "pluggable allocator" in gpu.fails("compact", script.pid, "--yes")
    report = gpu.json("drop", script.pid, "gone", "--yes")
    assert report["predicted_bytes"] == report["freed_bytes"] == 60 * MIB
    assert script.value("kept.numel() + take(2).numel()") == 102 * MIB


def test_running_out_of_memory_is_noticed_where_the_program_catches_it(gpu, cuda):
    script, server = gpu.script(SETUP + "kept = take(100)", **cuda), gpu.serve()
    server.process_of(script.pid)
    script.run(
        "try: take(2**20)\nexcept torch.cuda.OutOfMemoryError as error: print(error, file=open('said.txt', 'w'))"
    )
    with connect(gpu, script.pid) as link:
        events = until(lambda: ask(link, "status", events_since=0)["status"]["events"])
    assert "too_large" in str(events)
    assert gpu.json("explain", "said.txt")["requested_bytes"] == 2**40


LIMITED = (
    SETUP + "torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)\n"
)
GATHERING = {
    "a list": ("outputs = []\ndef step(): outputs.append(take(20))", "`outputs` holds", "Keep fewer items"),
    "a method's cache": (
        "import functools\nclass Trial:\n    def __init__(self): self.weights = take(20)\n"
        "    @functools.cache\n    def rate(self): return 1\ndef step(): Trial().rate()",
        "Out of memory: a leak.",
        "`cache_clear()`",
    ),
}


def run_to_its_end(gpu, cuda, code, *flags):
    job = gpu.command("run", *flags, "--", sys.executable, "-c", LIMITED + code, **cuda)
    return job.communicate()[1].partition("vramscope: ")[2]


@pytest.mark.parametrize("name", GATHERING)
def test_what_has_gathered_is_named_with_its_own_cure(gpu, cuda, name):
    code, cause, cure = GATHERING[name]
    told = run_to_its_end(gpu, cuda, code + "\nfor _ in range(99): step()")
    assert [words in told for words in (cause, cure, "set_per_process_memory_fraction")] == [True] * 3, told
    assert [words in told for words in ("smaller batch", "PID", "caught")] == [False] * 3, told
    (evidence,) = gpu.folder.glob("state/vramscope/oom/*")
    (stored,) = gpu.json("report", evidence)["findings"]
    assert cure in stored["advice"]


def test_a_models_own_layers_are_no_collection(gpu, cuda):
    code = "model = torch.nn.ParameterList(torch.nn.Parameter(take(20), False) for _ in range(45)); take(300)"
    told = run_to_its_end(gpu, cuda, code)
    assert ("full of live data" in told, "similar items" in told) == (True, False), told


def test_errors_that_were_caught_are_counted_at_the_end_unless_it_is_quiet(gpu, cuda):
    code = "for _ in range(14):\n    try: take(2**20)\n    except torch.cuda.OutOfMemoryError: pass"
    told = run_to_its_end(gpu, cuda, code)
    assert ("caught 14 out-of-memory errors" in told, "the request is too large" in told) == (True, True), told
    assert run_to_its_end(gpu, cuda, code, "--quiet") == run_to_its_end(gpu, cuda, "take(5)") == ""


@since(2, 13)
def test_a_request_that_pytorch_rejects_by_itself_is_explained(gpu, cuda):
    script = gpu.script(SETUP + "kept = take(100)", **cuda, PYTORCH_CUDA_ALLOC_CONF="throw_on_cudamalloc_oom:True")
    script.run(
        "try: take(2**18)\nexcept torch.cuda.OutOfMemoryError as error: print(error, file=open('said.txt', 'w'))"
    )
    finding = gpu.json("explain", "said.txt")
    assert (finding["requested_bytes"], "throw_on_cudamalloc_oom" in finding["advice"]) == (2**38, True)


def test_stacks_name_the_line_and_give_way_to_the_programs_own(gpu, cuda):
    script = gpu.script(SETUP + "first = take(2)", **cuda, VRAMSCOPE_STACKS="1")
    script.run("kept = take(100)")
    assert gpu.json("holders", script.pid)["lines"][0]["size_bytes"] >= 100 * MIB
    script.run("torch.cuda.memory._record_memory_history(max_entries=10); more = take(50)")
    until(lambda: gpu.listed(script.pid)["stacks"] == "program")


def test_libtorch_is_read_empties_its_cache_and_records_stacks(gpu, cuda):
    (gpu.folder / "keeper.cpp").write_text("""
#include <ATen/ops/empty.h>
#include <cstdio>
#include <dlfcn.h>
#include <unistd.h>
// While that file is there, freeing fails with "not supported", and libtorch throws.
extern "C" int cudaFree(void *address) {
    return access("free-fails", F_OK) ? ((int (*)(void *))dlsym(RTLD_NEXT, "cudaFree"))(address) : 801;
}
at::Tensor keep_more() { return at::empty({25 << 20}, at::kCUDA); }
int main() {
    std::vector<at::Tensor> kept;
    at::empty({75 << 20}, at::kCUDA);
    getchar();
    do kept.push_back(keep_more()); while (getchar() != EOF);
}
""")
    abi = subprocess.check_output(
        [sys.executable, "-c", "import torch; print(+torch.compiled_with_cxx11_abi())"], text=True
    )
    flags = [
        "-std=c++20",
        "-w",
        "-rdynamic",
        f"-D_GLIBCXX_USE_CXX11_ABI={abi.strip()}",
        f"-I{TORCH}/include",
        f"-L{TORCH}/lib",
    ]
    libraries = [
        f"-Wl,-rpath,{TORCH}/lib,--no-as-needed,--allow-shlib-undefined",
        "-ltorch_cuda",
        "-ltorch_cpu",
        "-lc10",
        "-ldl",
    ]
    assert gpu.start(["c++", *flags, "keeper.cpp", "-o", "keeper", *libraries]).wait() == 0
    program = gpu.start(["vramscope", "run", "--stacks", "--", "./keeper"], stdin=subprocess.PIPE, **cuda)
    until(lambda: (gpu.listed(program.pid) or {}).get("stacks") == "on")
    until(lambda: gpu.ledger(program.pid)["cached_bytes"] == 300 * MIB)
    assert assert_all_is_named(gpu, program.pid)["PyTorch's allocator"]["size_bytes"] == 300 * MIB
    (gpu.folder / "free-fails").touch()
    assert "libtorch raised an error" in gpu.fails("empty-cache", program.pid)
    (gpu.folder / "free-fails").unlink()
    report = gpu.json("empty-cache", program.pid)
    assert report["freed_bytes"] == report["predicted_bytes"] == 300 * MIB
    print(file=program.stdin, flush=True)
    until(lambda: gpu.ledger(program.pid)["in_use_bytes"] == 100 * MIB)
    lines = gpu.json("holders", program.pid)["lines"]
    assert [line["size_bytes"] for line in lines if "keep_more" in str(line)] == [100 * MIB]


def test_a_busy_programs_map_is_sent_again_only_when_it_has_been_read_again(gpu, cuda):
    script = gpu.script(SETUP + "many = [torch.empty(3, device='cuda') for _ in range(50_000)]", **cuda)
    server = gpu.serve()
    process = server.process_of(script.pid, lambda one: one["memory"] and one["memory"][0]["in_use_bytes"])
    path, stop = f"processes/{process['id']}/map", gpu.folder / "stop"
    script.send(f"import os\nwhile not os.path.exists({str(stop)!r}): take(1)\nmany.clear()")

    def unchanged_revision():
        known = server.get(path).get("revision")
        return known and server.http.get(path, params={"known": known}).status_code == 204 and known

    known = until(unchanged_revision)
    assert server.http.get(path, params={"known": known - 1}).json()["devices"][0]["segments"]
    assert server.http.get(path, params={"known": "x"}).status_code == 400
    stop.touch()
    script.receive()
    newer = until(lambda: (sent := server.http.get(path, params={"known": known})).status_code == 200 and sent.json())
    until(lambda: "revision" not in server.get(path))
    assert newer.get("revision") != known
    assert {block["state"] for one in server.get(path)["devices"][0]["segments"] for block in one["blocks"]} == {"free"}


def test_too_many_blocks_for_a_map_still_have_holders(gpu, cuda):
    script = gpu.script(
        SETUP + "many = [torch.empty(3, device='cuda') for _ in range(262_144)]; kept = take(2)", **cuda
    )
    holders = gpu.holders(script.pid, "0")
    assert [(one["path"], one["retained_bytes"]) for one in holders] == [("many", 128 * MIB), ("kept", 2 * MIB)]
    assert holders[0]["offloadable"]
    assert "blocks" in adapter_check(gpu, script.pid)["detail"]
    report = gpu.json("clear", script.pid, "many", "--yes")
    assert report["predicted_bytes"] == report["freed_bytes"] == 128 * MIB
