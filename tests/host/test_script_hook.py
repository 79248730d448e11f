"""`install --scripts`, in a virtual environment that each test makes."""

import shutil
import subprocess
import sys

import pytest
from harness.lab import copy_installation


@pytest.fixture
def venv(lab):
    """It has vramscope, and an empty module in CuPy's place."""
    prefix = lab.folder / "my env é"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    packages = copy_installation(prefix)
    (packages / "cupy.py").touch()
    lab.environment |= {"PATH": f"{prefix}/bin:{lab.environment['PATH']}", "PYTHONPATH": ""}
    assert lab.json("install", "--scripts")["files"] == [str(packages / "vramscope-scripts.pth")]
    return packages


def test_a_program_gets_a_probe_when_it_first_imports_a_gpu_library(lab, venv):
    script = lab.script("import importlib.util; importlib.util.find_spec('cupy')", probe=False, python="python")
    assert (lab.listed(script.pid), script.value("'vramscope' in sys.modules")) == (None, False)
    script.run("import cupy")
    assert lab.listed(script.pid)["attached"]


def test_installing_twice_is_harmless_and_uninstall_removes_the_hook(lab, venv):
    lab.cli("install", "--scripts")
    assert lab.json("uninstall")["files"] == [str(venv / "vramscope-scripts.pth")]
    assert lab.listed(lab.script("import cupy", probe=False, python="python").pid) is None


def test_a_removed_package_breaks_nothing(lab, venv):
    shutil.rmtree(venv / "vramscope")
    child = lab.start(
        ["python", "-c", "import cupy; print(1)"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, LC_ALL="C"
    )
    assert child.communicate()[0] == "1\n"
