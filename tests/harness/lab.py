"""One test's private world: its own run directory, its own driver, and the processes that it started."""

import ctypes
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

from .child import Child
from .parts import Kernel, Script, Server

ROOT = Path(__file__).parent.parent.parent
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / os.environ.get("CARGO_BUILD_TARGET", "")
STANDIN = TARGET / "debug/libstandin_driver.so"
# The folder that the wheel was installed into.
SITE = str(Path(importlib.util.find_spec("vramscope").origin).parent.parent)

# A shell's background job ignores SIGINT, and children would inherit that. Tests interrupt theirs.
signal.signal(signal.SIGINT, signal.default_int_handler)


class _ProcessInfo(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_uint64), ("instances", ctypes.c_uint * 2))


class Lab:
    def __init__(self, folder):
        self.folder = folder
        self.children = []
        # For children that must end their own.
        self.stops = []
        self.cleanups = ExitStack()
        self.sockets = Path(self.cleanups.enter_context(tempfile.TemporaryDirectory(prefix="vs")))
        self.nvml_path = "libnvidia-ml.so.1"
        # Children do without vramscope, unless it was installed into one folder with what they need.
        hidden = (
            ("", SITE)
            if all(name.startswith(("vramscope", "bin", "etc", "share")) for name in os.listdir(SITE))
            else ("",)
        )
        paths = [path for path in os.environ.get("PYTHONPATH", "").split(":") if path not in hidden]
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("VRAMSCOPE", "SSH_"))},
            "VRAMSCOPE_RUN_DIR": str(folder / "run"),
            # The limit is in wall-clock time, and on a busy machine a search could reach the default.
            "VRAMSCOPE_SEARCH_SECONDS": "60",
            "XDG_STATE_HOME": str(folder / "state"),
            "IPYTHONDIR": str(folder / "ipython"),
            "PYTHONPATH": ":".join(paths),
            "PATH": f"{SITE}/bin:{sysconfig.get_path('scripts')}:{ROOT}/.tools/servers/bin:{os.environ['PATH']}:/usr/sbin",
            "OMP_NUM_THREADS": "1",
        }

    def use_standin(self, refuses=True):
        """Unless it `refuses`, its GPUs give more memory than they have."""
        folder = self.folder / "driver"
        folder.mkdir()
        if not refuses:
            (folder / "unlimited").touch()
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            shutil.copy(STANDIN, folder / name)
        self.environment |= {"LD_LIBRARY_PATH": str(folder), "STANDIN_DIR": str(folder)}
        os.environ["STANDIN_DIR"] = str(folder)
        self.nvml_path = str(folder / "libnvidia-ml.so.1")

    def use_standin_runtime(self):
        """Lets a CUDA build of PyTorch allocate from the stand-in driver. Returns what its environment needs."""
        folder = self.folder / "runtime"
        folder.mkdir()
        for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
            source, driver = ROOT / "tests/standin/runtime.c", self.folder / "driver" / name
            subprocess.run(
                ["cc", "-shared", "-fPIC", f"-Wl,-soname,{name}", source, driver, "-o", folder / name], check=True
            )
        return {"LD_LIBRARY_PATH": str(folder), "LD_PRELOAD": str(folder / "libcuda.so.1"), "STANDIN_DEVICES": "1"}

    def nvml(self, pid, device=0):
        """The process's bytes, asked of NVML directly."""
        nvml, handle = ctypes.CDLL(self.nvml_path), ctypes.c_void_p()
        count, listed = ctypes.c_uint(256), (_ProcessInfo * 256)()
        assert nvml.nvmlInit_v2() == nvml.nvmlDeviceGetHandleByIndex_v2(device, ctypes.byref(handle)) == 0
        assert nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(count), listed) == 0
        return sum(process.bytes for process in listed[: count.value] if process.pid == pid)

    def start(self, command, stdin=subprocess.DEVNULL, stdout=None, stderr=None, **environment):
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        user = environment.pop("as_user", None)
        streams |= {} if user is None else {"user": user, "group": user, "extra_groups": []}
        child = Child(
            list(map(str, command)), cwd=self.folder, env=self.environment | environment, text=True, **streams
        )
        self.children.append(child)
        return child

    def command(self, *arguments, **environment):
        """Start `vramscope`, with its output piped."""
        return self.start(["vramscope", *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, **environment)

    def cli(self, *arguments, **environment):
        child = self.command(*arguments, **environment)
        output, errors = child.communicate(timeout=150)
        assert child.returncode == 0, errors
        return output

    def fails(self, *arguments, **environment):
        child = self.command(*arguments, **environment)
        errors = child.communicate(timeout=150)[1]
        assert child.returncode > 0
        assert "panicked" not in errors
        return errors

    def json(self, *arguments, **environment):
        return json.loads(self.cli("--json", *arguments, **environment))

    def listed(self, pid, **environment):
        return next((process for process in self.json("ps", **environment)["processes"] if process["pid"] == pid), None)

    def ledger(self, pid):
        (ledger,) = self.listed(pid)["memory"]
        return ledger

    def holders(self, pid, device="cpu"):
        return self.json("holders", pid, "--device", device)["holders"]

    def kernel(self, attach=True, **environment):
        kernel = Kernel(self, **environment)
        if attach:
            self.cli("attach", kernel.pid)
        return kernel

    def script(self, code="", **options):
        script = Script(self, **options)
        script.run(code)
        return script

    def serve(self, *arguments, **options):
        return Server(self, *arguments, **options)

    def close(self):
        for stop in self.stops:
            stop()
        for child in self.children:
            child.kill()
            child.wait()
        self.cleanups.close()


def rows(ledger):
    return [ledger[f"{row}_bytes"] for row in ("in_use", "cached", "stranded", "unclaimed", "context")]


def folders_in_tmp():
    """The names in /tmp under which the checkout or an environment lives. A process with its own /tmp needs them too."""
    return {path.parts[2] for path in map(Path, (ROOT, SITE, sys.prefix)) if path.is_relative_to("/tmp")}


def copy_installation(prefix):
    """Installs vramscope in a virtual environment, and returns that environment's folder of packages."""
    (packages,) = prefix.glob("lib/python3*/site-packages")
    shutil.copytree(Path(SITE, "vramscope"), packages / "vramscope")
    shutil.copy(Path(SITE, "bin/vramscope"), prefix / "bin")
    return packages
