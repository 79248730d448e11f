"""Runs tests/adapters beside the real JAX, Numba, TensorFlow, CuPy and RMM. Its arguments go to pytest."""

import subprocess
import sys

from environments import install, temporary_environment
from toolchain import ROOT

if __name__ == "__main__":
    with temporary_environment() as prefix:
        install(prefix, "--requirements", str(ROOT / "tools/adapter-requirements.txt"))
        pytest = [str(prefix / "bin/python"), "-m", "pytest", "-q", "-n", "2", "tests/adapters", *sys.argv[1:]]
        sys.exit(subprocess.run(pytest, cwd=ROOT).returncode)
