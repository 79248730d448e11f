"""`attach` by tracing: awkward programs, refusals, containers, other users, and the offers to attach."""

import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from harness import MIB, until
from harness.awkward import MODES, Awkward, compile_awkward, pythons, trial
from harness.lab import ROOT, SITE, folders_in_tmp
from harness.skips import skip_for_version

CPU = ("--device", "cpu")
BIG = "import numpy; data = numpy.ones(2**20)"
NEWEST_GLIBC = ROOT / ".tools/glibc/usr/lib/x86_64-linux-gnu"
PTRACE_SEIZE = 0x4206
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes root")


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    return compile_awkward(tmp_path_factory.mktemp("awkward"))


@pytest.fixture(scope="module", autouse=True)
def skip_where_tracing_is_forbidden():
    """Tries what `attach` does, which is to trace a sibling. Yama, capabilities and seccomp each have a say in that."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as sibling:
        seize = f"import ctypes; print(ctypes.CDLL(None).ptrace({PTRACE_SEIZE}, {sibling.pid}, 0, 0))"
        status = int(subprocess.check_output([sys.executable, "-c", seize]))
    if status != 0:
        pytest.skip("this user may not trace a process. Root may, unless kernel.yama.ptrace_scope is 3")


@pytest.mark.parametrize("mode", MODES)
def test_an_awkward_program_gets_a_probe_and_runs_on_unharmed(lab, awkward, mode):
    chance = random.Random(mode)
    for _ in range(4):
        assert trial(lab, awkward, mode, chance)[1] >= 0


@pytest.mark.parametrize("python", pythons().values(), ids=pythons())
def test_the_programs_modules_stay_as_they_are_until_it_imports_vramscope_itself(lab, python):
    code = "import sys; before = [*sys.modules]; print(flush=True); input(); print([*sys.modules] == before)"
    code += "; import vramscope; print(vramscope.holders('cpu'), vramscope._bridge._has_started, len(vramscope.ps()))"
    program = lab.start([python, "-I", "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    program.stdout.readline()
    lab.cli("attach", program.pid)
    lab.cli("holders", program.pid, *CPU)
    lab.cli("reclaim", program.pid, *CPU, "--yes")
    assert program.communicate("\n")[0].startswith("True\n[] True ")


def test_containers_that_the_program_imports_after_attach_are_known(lab):
    code = (
        f"print(flush=True); input(); import collections, functools; {BIG}; rows = collections.deque([data]); del data"
    )
    code += "; load = functools.cache(lambda: numpy.ones(2**21)); load(); print(flush=True); input()"
    program = lab.start([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    program.stdout.readline()
    lab.cli("attach", program.pid)
    print(file=program.stdin, flush=True)
    program.stdout.readline()
    assert lab.json("clear", program.pid, "rows", "load", *CPU, "--yes")["freed_bytes"] == 24 * MIB


@pytest.mark.parametrize("mode", ["c-crowded", "c-allocating", "python-threads"])
def test_it_works_on_the_newest_glibc(lab, awkward, mode):
    if not (NEWEST_GLIBC / "libc.so.6").exists():
        skip_for_version("Debian's newest glibc is fetched only on Debian")
    prefix = [NEWEST_GLIBC / "ld-linux-x86-64.so.2", "--library-path", NEWEST_GLIBC]
    program = Awkward(lab, awkward, mode, prefix=prefix)
    assert str(NEWEST_GLIBC) in Path(f"/proc/{program.pid}/maps").read_text()
    assert lab.json("attach", program.pid)["attached"]
    program.finish()


@pytest.mark.parametrize("mode", ["c-sleeping", "python-computing"])
def test_attaches_that_race_all_find_the_one_probe(lab, awkward, mode):
    program = Awkward(lab, awkward, mode)
    for command in [lab.command("attach", program.pid) for _ in range(5)]:
        assert "has a probe" in "".join(command.communicate()) and command.returncode == 0
    assert [thread.name() for thread in map(psutil.Process, threads_of(program))].count("vramscope-work") == 1
    program.finish()


def threads_of(program):
    return [thread.id for thread in psutil.Process(program.pid).threads()]


def test_a_program_with_few_descriptors_left_keeps_them_and_the_advice_works(lab):
    code = "import os, resource; resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))"
    script = lab.script(f"{code}\nwhile os.dup(0) < 62: pass", probe=False)
    text = refusal(lab, script.pid)
    assert "last file descriptor" in text
    subprocess.run(text.split("`")[1].split(), check=True)
    assert lab.json("attach", script.pid)["attached"]


@pytest.mark.parametrize("mode", ["c-registers", "c-allocating", "c-sleeping", "c-signalled", "python-computing"])
def test_a_program_runs_on_when_attach_is_killed(lab, awkward, mode):
    chance = random.Random(mode)
    for _ in range(8):
        assert trial(lab, awkward, mode, chance, is_cut_off=True)[1] > 0


@pytest.mark.parametrize("python", pythons().values(), ids=pythons())
def test_every_python_at_hand_is_left_as_it_was(lab, python):
    script = lab.script("import gc, os, signal", probe=False, python=python)
    state = "[sys.path, sys.getswitchinterval(), gc.get_threshold(), 'threading' in sys.modules, list(signal.pthread_sigmask(0, [])), sorted(os.listdir('/proc/self/fd'))]"
    before = script.value(state)
    assert lab.json("attach", script.pid)["attached"]
    assert script.value(state) == before
    assert lab.holders(script.pid) == []
    assert "already" in lab.cli("attach", script.pid)
    script.process.stdin.close()
    assert (script.process.wait(), list(lab.folder.glob("run/*.sock"))) == (0, [])


def test_a_wait_in_epoll_keeps_the_time_that_it_had_left(lab):
    if "se.exec_start" not in Path("/proc/self/sched").read_text():
        skip_for_version("this kernel does not tell since when a thread sleeps")
    script = lab.script("import select; poller = select.epoll()", probe=False)
    script.send("poller.poll(600)")
    timeout = lambda: int(Path(f"/proc/{script.pid}/syscall").read_text().split()[4], 16)  # noqa: E731
    until(lambda: Path(f"/proc/{script.pid}/syscall").read_text().startswith(("232 ", "281 ")))
    asleep = time.monotonic()
    until(lambda: time.monotonic() - asleep > 0.5)
    lab.cli("attach", script.pid)
    assert 500_000 < timeout() < 599_700


def test_a_programs_own_module_with_a_standard_name_stays_its_own(lab):
    (lab.folder / "weakref.py").write_text("MINE = True")
    script = lab.script("sys.modules.pop('weakref', None); sys.path.insert(0, '')", probe=False)
    lab.cli("attach", script.pid)
    assert script.value("__import__('weakref').MINE") is True


def test_a_kernel_in_the_middle_of_a_cell_is_attached_to_and_actions_wait_for_that_cell(lab):
    kernel = lab.kernel(attach=False)
    with kernel.busy(before=BIG):
        assert lab.json("attach", kernel.pid)["attached"]
        assert lab.holders(kernel.pid)[0]["path"] == "data"
        command = lab.command("drop", kernel.pid, "data", *CPU, "--yes")
        assert "the running cell" in command.stderr.readline()
    assert command.communicate()[0].startswith("Freed 8 MiB")
    assert kernel.run("1")["execution_count"] == 2


def test_a_cuda_program_with_no_python_gets_its_ledger(standin):
    source = standin.folder / "pool.c"
    source.write_text(POOL_PROGRAM)
    subprocess.run(["cc", source, "-o", source.with_suffix(""), "-ldl", "-pthread"], check=True)
    program = standin.start([source.with_suffix("")], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert program.stdout.readline() == "0\n"
    assert standin.ledger(program.pid)["unclaimed_bytes"] is None
    standin.cli("attach", program.pid)
    assert standin.ledger(program.pid)["unclaimed_bytes"] == 64 * MIB
    assert program.communicate("")[0] == "" and program.returncode == 0


POOL_PROGRAM = r"""
#include <dlfcn.h>
#include <stdio.h>
#define CALL(name, ...) ((int (*)())dlsym(cuda, #name))(__VA_ARGS__)
int main(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW), *context, *memory;
    int failures = CALL(cuInit, 0);
    failures += CALL(cuDevicePrimaryCtxRetain, &context, 0);
    failures += CALL(cuCtxPushCurrent_v2, context);
    printf("%d\n", failures + CALL(cuMemAlloc_v2, &memory, 64L << 20));
    fflush(stdout);
    return getchar() != EOF;
}
"""


def refusal(lab, pid):
    maps = Path(f"/proc/{pid}/maps").read_text()
    text = lab.fails("attach", pid)
    assert Path(f"/proc/{pid}/maps").read_text() == maps
    return text


def test_a_stopped_or_traced_program_is_refused_and_stays_so(lab, awkward):
    program = Awkward(lab, awkward, "c-sleeping")
    program.process.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(program.pid).status() == "stopped")
    assert f"kill -CONT {program.pid}" in refusal(lab, program.pid)
    assert psutil.Process(program.pid).status() == "stopped"
    program.process.send_signal(signal.SIGCONT)
    tracer = lab.script(
        f"import ctypes; assert ctypes.CDLL(None).ptrace({PTRACE_SEIZE}, {program.pid}, 0, 0) == 0", probe=False
    )
    assert f"traced by PID {tracer.pid}" in refusal(lab, program.pid)
    tracer.process.kill()
    program.finish()


@pytest.mark.parametrize(
    ("source", "flags", "reason"),
    [
        ("", ["-static"], "linked statically"),
        ("void _Py_DecRefShared(void) {}", ["-rdynamic"], "free-threaded"),
        ("int Py_IsInitialized(void) { return 1; }", ["-rdynamic"], "3.10 or newer"),
    ],
)
def test_a_program_that_cannot_take_a_probe_is_refused_untouched(lab, source, flags, reason):
    main = '#include <stdio.h>\nint main(void) { puts("ready"); fflush(stdout); return getchar() != EOF; }\n'
    subprocess.run(["cc", "-xc", "-", "-o", lab.folder / "job", *flags], input=main + source, text=True, check=True)
    program = lab.start([lab.folder / "job"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    program.stdout.readline()
    assert reason in refusal(lab, program.pid)
    assert (program.communicate("")[0], program.returncode) == ("", 0)


@as_root
def test_a_process_in_its_own_namespaces_that_cannot_see_the_package(lab):
    carried = folders_in_tmp()
    steps = [f"mount -t tmpfs none {SITE}", "mkdir tmp", "mount -t tmpfs none tmp"]
    steps += [f"mkdir tmp/{name} && mount --rbind /tmp/{name} tmp/{name}" for name in carried]
    hide = " && ".join([*steps, "mount --rbind tmp /tmp", 'exec env -u VRAMSCOPE_RUN_DIR "$@"'])
    prefix = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", hide, "sh"]
    if subprocess.run([*prefix[:5], "true"]).returncode != 0:
        pytest.skip("no namespaces can be made here")
    script = lab.script(BIG, probe=False, prefix=prefix)
    (inner,) = psutil.Process(script.pid).children()
    assert script.value("__import__('os').getpid()") == 1
    lab.cli("attach", inner.pid)
    assert lab.json("drop", inner.pid, "data", *CPU, "--yes")["freed_bytes"] == 8 * MIB
    assert set(script.value("__import__('os').listdir('/tmp')")) == {"vramscope-0", *carried}


@pytest.fixture
def other_user(lab, awkward):
    """A folder that user 64123 can use, with the awkward program and the installed package in it."""
    folder = Path(lab.cleanups.enter_context(tempfile.TemporaryDirectory()))
    shutil.copy(awkward, folder)
    for part in ("bin", "vramscope"):
        shutil.copytree(Path(SITE, part), folder / part)
    os.chown(folder, 64123, 64123)
    lab.folder, lab.environment["VRAMSCOPE_RUN_DIR"] = folder, str(folder / "run")
    return folder


@as_root
def test_root_attaches_to_anyones_process(lab, other_user):
    program = Awkward(lab, other_user / "awkward", "c-sleeping", as_user=64123)
    assert lab.json("attach", program.pid)["attached"]
    program.finish()


@as_root
def test_one_who_may_not_trace_is_told_the_rule_and_the_ways_forward(lab, other_user):
    # A program whose file its user cannot read is not dumpable.
    (other_user / "awkward").chmod(0o711)
    program = Awkward(lab, other_user / "awkward", "c-sleeping", as_user=64123)
    text = lab.fails("attach", program.pid, as_user=64123, PATH=str(other_user / "bin"))
    assert f"`sudo {other_user}/bin/vramscope attach {program.pid}`" in text
    assert "install --scripts" in text
    program.finish()


@pytest.mark.parametrize(("answer", "is_attached"), [(b"\n", False), (b"y\n", True)])
def test_a_command_offers_to_attach_and_never_does_so_unasked(lab, answer, is_attached):
    script = lab.script(BIG, probe=False)
    assert f"vramscope attach {script.pid}" in lab.fails("drop", script.pid, "data", *CPU, "--yes")
    assert "Leave out --no-trace" in lab.fails("attach", script.pid, "--no-trace")
    assert lab.listed(script.pid) is None
    ours, theirs = pty.openpty()
    child = lab.start(["vramscope", "holders", script.pid, *CPU], stdin=theirs, stderr=theirs, stdout=subprocess.PIPE)
    os.write(ours, answer)
    assert ("8 MiB  data" in child.communicate()[0], lab.listed(script.pid) is not None) == (is_attached, is_attached)


def test_a_kernel_that_cannot_be_reached_by_a_request_is_traced_instead(lab):
    kernel = lab.kernel(attach=False)
    kernel.file.unlink()
    assert lab.json("attach", kernel.pid)["attached"]
    assert "Holds" in kernel.show("%vram")["text/plain"]
