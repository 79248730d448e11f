"""The probe leaves the program's descriptors, modules, locks and signals alone."""

import subprocess
import sys

import pytest
from harness import until
from harness.lab import ROOT

# Refuses close_range and unshare, as Docker's older profiles do.
SANDBOX = """
import ctypes, os, platform, struct, sys
refused = {"x86_64": (436, 272), "aarch64": (436, 97)}[platform.machine()]
steps = [(0x20, 0, 0, 0), (0x15, 2, 0, refused[0]), (0x15, 1, 0, refused[1]), (6, 0, 0, 0x7FFF0000), (6, 0, 0, 0x50001)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
assert prctl(38, word(1), word(0), word(0), word(0)) == 0
assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0
os.execvp(sys.argv[1], sys.argv[1:])
"""


@pytest.mark.parametrize("prefix", [(), (sys.executable, "-c", SANDBOX)], ids=["plain", "sandboxed"])
def test_a_daemon_that_closes_every_descriptor_keeps_its_files_and_its_probe(lab, prefix):
    for number in range(8):
        (lab.folder / f"data{number}").write_bytes(b"0123456789" * 9)
    script, server = lab.script(prefix=prefix), lab.serve()
    server.process_of(script.pid)
    script.run("import os; os.closerange(3, 4096); files = [open(f'data{n}', 'r+b', 0) for n in range(8)]")
    until(lambda: (lab.listed(script.pid) or {}).get("attached"))
    script.run("child = os.fork() or os._exit(sum(os.pread(file.fileno(), 1, 0) == b'0' for file in files))")
    assert script.value("[os.waitpid(child, 0)[1] >> 8, [file.tell() for file in files]]") == [8, [0] * 8]
    script.process.stdin.close()
    assert script.process.wait() == 0
    assert {path.read_bytes() for path in lab.folder.glob("data?")} == {b"0123456789" * 9}


def test_a_pipe_that_the_program_closes_is_closed(lab):
    script = lab.script()
    script.send("import os, time; os.close(1); time.sleep(600)")
    assert script.process.stdout.read() == ""


@pytest.mark.parametrize("python", [sys.executable, *sorted(ROOT.glob(".tools/pythons/*/bin/python"))])
@pytest.mark.parametrize("way", [["job/main.py"], ["-m", "main"]])
def test_run_leaves_the_programs_own_modules_to_it(lab, python, way):
    names = ["signal", "types", "threading", "typing", "opcode", "weakref", "enum", "contextlib", "functools", "token"]
    names = names if len(way) == 1 else [name for name in names if name not in ("types", "contextlib", "functools")]
    (lab.folder / "job").mkdir()
    for name in names:
        (lab.folder / f"job/{name}.py").write_text("MINE = True")
    check = f"print([name for name in {names} if hasattr(__import__(name), 'MINE')], flush=True); input()"
    (lab.folder / "job/main.py").write_text(check)
    command = [python, *way]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "PYTHONPATH": "job" * (len(way) - 1)}
    plain, watched = lab.start(command, **pipes), lab.start(["vramscope", "run", "--", *command], **pipes)
    assert "signal" in watched.stdout.readline() == plain.stdout.readline()
    assert lab.holders(watched.pid) == []


CONSTRUCTOR = """
#include <stdlib.h>
__attribute__((constructor)) static void start(void) { ((void (*)(void))strtoul(getenv("CALLBACK"), 0, 10))(); }
"""


def test_the_probe_waits_for_the_dynamic_loader_without_the_gil(standin):
    """A library's constructor runs with the loader's lock held, and this one calls Python."""
    (standin.folder / "slow.c").write_text(CONSTRUCTOR)
    subprocess.run(["cc", "-shared", "-fPIC", "slow.c", "-o", "slow.so"], cwd=standin.folder, check=True)
    script = standin.script("""
import ctypes, numpy, os, threading, time, vramscope
inside = threading.Event()
@ctypes.CFUNCTYPE(None)
def callback(): inside.set(); [time.sleep(0.01) for _ in range(100)]
os.environ["CALLBACK"] = str(ctypes.cast(callback, ctypes.c_void_p).value)
dlopen = ctypes.CDLL(None).dlopen
def beside_loader(call, name):
    open(name, "wb", 0).write(open("slow.so", "rb").read())
    inside.clear(); loader = threading.Thread(target=dlopen, args=(name.encode(), 2)); loader.start(); inside.wait()
    call(); loader.join()
""")
    calls = [
        "vramscope._native.driver_in_use()",
        "vramscope._native.find_counters(0, None)",
        "vramscope.holders('cpu')",
    ]
    for number, call in enumerate([*calls, "vramscope._native.allocations([1])", "os.fork() or os._exit(0)"]):
        script.run(f"beside_loader(lambda: {call}, './copy{number}.so')")
    assert standin.listed(script.pid)["attached"]


def test_the_thread_that_searches_takes_no_signal(lab):
    script = lab.script("""
import signal, vramscope
context, masks = vramscope._bridge.SearchContext, []
vramscope._bridge.SearchContext = lambda *given: (masks.append(signal.pthread_sigmask(signal.SIG_BLOCK, [])), context(*given))[1]
vramscope.holders("cpu")
""")
    assert script.value("[{signal.SIGINT, signal.SIGALRM, signal.SIGCHLD} <= mask for mask in masks]") == [True]
    assert script.value("len(signal.pthread_sigmask(signal.SIG_BLOCK, []))") == 0
