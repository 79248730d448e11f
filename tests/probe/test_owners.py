"""Owners, on the stand-in driver, which makes the calls that the real one does."""

import gzip
import json
import subprocess

import pytest
from harness import MIB, until
from harness.awkward import pythons
from harness.owners import assert_all_is_named, checked_owners
from harness.page import TWO_GPUS
from harness.parts import PROGRAMS

SETUP = f"import sys, ctypes; sys.path.insert(0, {str(PROGRAMS)!r}); import raw_cuda as cuda\n"
LIBRARY = (
    "int cuMemAlloc_v2(void **, long); void *take(long mib) { void *at; cuMemAlloc_v2(&at, mib << 20); return at; }"
)
LAUNCH = "cuda.call('cuLaunchKernel', ctypes.c_uint64({}))\n"
LIMIT = "cuda.made('cuCtxGetLimit', 0).value"


def build(lab, name, source, *flags):
    (lab.folder / "source.c").write_text(source)
    driver = lab.folder / "driver"
    assert lab.start(["cc", "-g", "source.c", "-o", name, *flags, f"-L{driver}", "-l:libcuda.so.1"]).wait() == 0


def sizes(part):
    return {label: owner["size_bytes"] // MIB for label, owner in part["by_label"].items()}


@pytest.mark.parametrize("python", pythons().values(), ids=pythons())
def test_each_library_is_named_with_the_line_and_the_import_that_made_it(standin, python):
    for name in ("libnvinfer.so.10", "libweather.so"):
        build(standin, name, LIBRARY, "-shared", "-fPIC")
    package = standin.folder / "site-packages/engine"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("from . import backend")
    (package / "backend.py").write_text(
        "import ctypes\ncuda = ctypes.CDLL('libcuda.so.1'); cuda.cuInit(0); context = ctypes.c_void_p()\n"
        "cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0); cuda.cuCtxPushCurrent_v2(context)\n"
        "ctypes.CDLL('./libnvinfer.so.10').take(ctypes.c_long(300))"
    )
    (standin.folder / "tr\u00e4in.py").write_text(
        "import ctypes, sys\nsys.path.append('site-packages')\nimport engine\n"
        "def step():\n    ctypes.CDLL('./libweather.so').take(ctypes.c_long(20))\n"
        "step(); step(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    program = standin.start(["vramscope", "run", "--", python, "tr\u00e4in.py"], **pipes)
    program.stdout.readline()
    part = checked_owners(standin, program.pid)
    assert sizes(part) == {"kernel stacks": 414, "TensorRT": 300, "CUDA context": 104, "libweather.so": 40}
    assert [owner["row"] for owner in part["owners"]] == ["context", "unclaimed", "context", "unclaimed"]
    text = standin.cli("owners", program.pid)
    assert "TensorRT, since `import engine` at tr\u00e4in.py:3" in text
    assert "libweather.so, since tr\u00e4in.py:5" in text


def test_a_kernel_that_is_attached_before_cuda_starts_has_every_byte_named_by_its_cell(standin):
    build(standin, "libweather.so", LIBRARY, "-shared", "-fPIC")
    kernel = standin.kernel()
    assert "libcuda" not in kernel.value("open('/proc/self/maps').read()")
    kernel.run(SETUP + "cuda.start()")
    kernel.run("import threading\ndef work(): cuda.start(); ctypes.CDLL('./libweather.so').take(ctypes.c_long(64))")
    kernel.run("thread = threading.Thread(target=work); thread.start(); thread.join()")
    assert assert_all_is_named(standin, kernel.pid)["libweather.so"]["origins"][0]["line"] == "In [2]:2"
    kernel.run("%load_ext vramscope\nimport vramscope, subprocess")
    assert kernel.value("vramscope.owners()['devices']") == standin.json("owners", kernel.pid)["devices"]
    assert "libweather.so, since In [2]:2" in kernel.show("%vram owners")["stdout"]
    assert "INJECTION" not in kernel.value("subprocess.getoutput('env')")


def test_a_child_that_inherits_the_request_to_be_called_gets_no_probe(standin):
    kernel = standin.kernel()
    code = SETUP + "cuda.start(); import os; print(len(os.listdir('/proc/self/task')))"
    kernel.run(f"import subprocess, sys; threads = subprocess.check_output([sys.executable, '-c', {code!r}])")
    assert kernel.value("threads") == b"1\n"
    assert "INJECTION" not in kernel.value("subprocess.getoutput('vramscope run -- true')")


def test_after_a_late_attach_what_comes_later_is_named(standin):
    kernel = standin.kernel(attach=False)
    kernel.run(SETUP + "cuda.start(); early = cuda.allocate(100)")
    standin.cli("attach", kernel.pid)
    kernel.run("late = cuda.allocate(30); cuda.free(early); cuda.churn(cuda.pool(), 64)")
    part = checked_owners(standin, kernel.pid)
    assert sizes(part) == {"raw_cuda.py's stream-ordered pool": 64, "raw_cuda.py": 30}
    assert part["unnamed_bytes"] == 518 * MIB
    assert "before the probe was loaded" in part["unnamed_reason"]


def test_after_a_late_attach_a_pool_has_the_share_that_it_reports(standin):
    kernel = standin.kernel(attach=False)
    kernel.run(SETUP + "cuda.start(); cuda.churn(cuda.pool(), 64)")
    standin.cli("attach", kernel.pid)
    part = checked_owners(standin, kernel.pid)
    assert (list(sizes(part).values()), part["unnamed_bytes"]) == ([64], 518 * MIB)


WRAPPER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
static void *(*real)(void *, const char *);
static int wrapped_init(int flags) { return ((int (*)(int))real(dlopen("libcuda.so.1", RTLD_NOW), "cuInit"))(flags); }
void *dlsym(void *handle, const char *name) {
    if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
    return strcmp(name, "cuInit") ? real(handle, name) : wrapped_init;
}
"""


def test_owners_are_named_behind_a_library_that_replaces_dlsym(standin):
    """HAMi shares a GPU in that way."""
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", standin.folder / "hook.so"], input=WRAPPER, text=True)
    script = standin.script(SETUP + "cuda.start(); cuda.allocate(100)", LD_PRELOAD=str(standin.folder / "hook.so"))
    assert sizes(checked_owners(standin, script.pid))["raw_cuda.py"] == 100


def test_a_native_program_has_its_own_lines(standin):
    source = f"""{LIBRARY}
        int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *), getchar(void);
        int main(void) {{ void *context; cuInit(0);
            cuDevicePrimaryCtxRetain(&context, 0); cuCtxPushCurrent_v2(context); take(50); return getchar(); }}"""
    build(standin, "solver", source)
    program = standin.start(["vramscope", "run", "--", "./solver"], stdin=subprocess.PIPE)
    until(lambda: standin.nvml(program.pid) == 568 * MIB)
    lines = {label: it["origins"][0]["line"] for label, it in assert_all_is_named(standin, program.pid).items()}
    assert lines["solver"].endswith("source.c:1 in take")
    assert lines["CUDA context"].endswith("source.c:4 in main")


def test_each_gpu_has_its_own_owners_and_pinned_memory_is_beside_them(standin):
    pin = "cuda.made('cuMemHostAlloc', ctypes.c_uint64({} << 20), 0)"
    script = standin.script(SETUP + "cuda.start(1); cuda.allocate(10); cuda.start(0); cuda.allocate(70)")
    script.run(f"{pin.format(256)}; cuda.call('cuMemFreeHost', {pin.format(9)})")
    assert [sizes(checked_owners(standin, script.pid, device))["raw_cuda.py"] for device in (0, 1)] == [70, 10]
    assert standin.json("owners", script.pid)["pinned_host_bytes"] == 256 * MIB
    assert "Pinned host memory, which is on no GPU: 256 MiB" in standin.cli("owners", script.pid)
    assert "holders" in standin.fails("owners", script.pid, "--device", "cpu")
    assert "Only GPU memory" in standin.fails("owners", standin.script(probe=False).pid, "--device", "cpu")


def test_the_magic_shows_only_the_chosen_gpus_owners(standin):
    kernel = standin.kernel()
    kernel.run(f"import sys; sys.path.append({str(PROGRAMS)!r})\n{TWO_GPUS}")
    shown = kernel.show("%vram owners --device 1")["stdout"]
    assert "GPU 1: 5.5 GiB" in shown and "GPU 0" not in shown
    assert "nothing on GPU 7" in kernel.run("%vram owners --device 7", may_fail=True)["evalue"]


def test_a_context_on_another_ranks_gpu_has_its_line(standin):
    (standin.folder / "rank.py").write_text(
        SETUP.replace("import raw_cuda as cuda", "import os, raw_cuda as cuda")
        + "cuda.start(int(os.environ['RANK'])); cuda.allocate(500); driver = ctypes.CDLL('libcuda.so.1')\n"
        + "driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)\nprint(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    ranks = [standin.start(["vramscope", "run", "--", "python", "rank.py"], RANK=rank, **pipes) for rank in "01"]
    for rank in ranks:
        rank.stdout.readline()
    assert [finding["line"] for finding in standin.listed(ranks[1].pid)["findings"]] == ["rank.py:3"]


def test_the_route_the_metrics_and_a_recording_agree(standin):
    script, server = standin.script(SETUP + "cuda.start(); cuda.allocate(70)"), standin.serve()
    path = f"processes/{server.process_of(script.pid)['id']}/owners"
    until(lambda: server.get(path)["devices"] == standin.json("owners", script.pid)["devices"])
    script.run("cuda.allocate(30)")
    wanted = f'owner="raw_cuda.py",purpose="buffers",user="{standin.listed(script.pid)["user"]}"}} {100 * MIB}'
    until(lambda: wanted in server.http.get(f"{server.url}/metrics").text)
    standin.cli("record", "run.jsonl.gz", "--duration", "1s")
    records = map(json.loads, gzip.decompress((standin.folder / "run.jsonl.gz").read_bytes()).splitlines())
    (recorded,) = [record["owners"] for record in records if record["type"] == "owners"]
    assert recorded["devices"] == server.get(path)["devices"]
    assert standin.serve("run.jsonl.gz", "--no-browser", command="open").get(path) == recorded


def test_on_a_driver_that_it_does_not_understand_it_steps_aside(standin):
    (standin.folder / "driver/strange-calls").touch()
    script = standin.script(SETUP + "cuda.start(); cuda.allocate(70)")
    assert checked_owners(standin, script.pid)["owners"] == []
    standin.serve()
    until(lambda: "not understood" in standin.cli("doctor"))
    script.run("cuda.free(cuda.allocate(10))")
    part = checked_owners(standin, script.pid)
    assert (part["owners"], part["unnamed_bytes"]) == ([], 588 * MIB)
    assert "not understood" in part["unnamed_reason"]


def test_it_can_be_switched_off(standin):
    script = standin.script(SETUP + "cuda.start()", VRAMSCOPE_OWNERS="0")
    assert "VRAMSCOPE_OWNERS" in checked_owners(standin, script.pid)["unnamed_reason"]


def test_forks_go_on_while_another_thread_allocates(standin):
    script = standin.script(SETUP + "import os, threading, vramscope; cuda.start(); done = threading.Event()")
    script.run("""
def churn():
    cuda.start()
    while not done.is_set(): cuda.free(cuda.allocate(2))
def fork():
    if not (pid := os.fork()): os._exit(vramscope._native.allocations_version() != 0)
    return os.waitpid(pid, 0)[1]
thread = threading.Thread(target=churn); thread.start()""")
    assert set(script.value("[fork() for _ in range(100)]")) == {0}
    script.run("done.set(); thread.join()")
    assert_all_is_named(standin, script.pid)


@pytest.mark.parametrize("chosen", [None, 4096])
def test_reclaim_shrinks_grown_stacks_to_the_limit_that_the_program_set(standin, chosen):
    kernel = standin.kernel()
    kernel.run(SETUP + "cuda.start(); kept = cuda.allocate(10)")
    kernel.run(f"cuda.call('cuCtxSetLimit', 0, ctypes.c_uint64({chosen}))" if chosen else "")
    before = standin.nvml(kernel.pid)
    for _ in range(2):
        kernel.run(LAUNCH.format(16384))
        assert sizes(checked_owners(standin, kernel.pid))["kernel stacks"] == 4374
        report = standin.json("reclaim", kernel.pid, "--yes")
        assert report["freed_bytes"] == pytest.approx(report["predicted_bytes"], abs=4 * MIB)
        assert (standin.nvml(kernel.pid), kernel.value(LIMIT)) == (before, chosen or 1024)


def test_a_limit_that_the_program_set_after_a_launch_stays(standin):
    kernel = standin.kernel()
    kernel.run(SETUP + "cuda.start()\n" + LAUNCH.format(4096) + "cuda.call('cuCtxSetLimit', 0, ctypes.c_uint64(8192))")
    assert standin.json("reset", kernel.pid, "--yes")["freed_bytes"] == 0
    assert (kernel.value(LIMIT), standin.holders(kernel.pid, 0)) == (8192, [])


@pytest.mark.parametrize("doubt", ["did not see CUDA start", "CUDA graph"])
def test_stacks_that_may_be_needed_are_a_holder_for_the_user_to_drop(standin, doubt):
    is_late = "start" in doubt
    kernel = standin.kernel(attach=not is_late)
    kernel.run(SETUP + "cuda.start()\n" + LAUNCH.format(16384))
    standin.cli("attach", kernel.pid)
    kernel.run("" if is_late else "cuda.call('cuGraphLaunch', ctypes.c_uint64(2**30))")
    report = standin.json("reclaim", kernel.pid, "--yes")
    assert report["freed_bytes"] == report["predicted_bytes"] == (0 if is_late else 1024 * MIB)
    assert kernel.value(LIMIT) == 16384
    found = standin.json("holders", kernel.pid)
    (holder,) = found["holders"]
    assert (holder["path"], holder["retained_bytes"], found["in_use_bytes"]) == ("kernel stacks", 3960 * MIB, 0)
    assert doubt in holder["why"]
    assert "recursive" in standin.cli("drop", kernel.pid, holder["id"], "--dry-run")
    assert standin.json("drop", kernel.pid, holder["id"], "--yes")["freed_bytes"] == 3960 * MIB
    assert kernel.value(LIMIT) == 1024
