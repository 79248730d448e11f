import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from harness.lab import Lab

NAMES = "search many_tensors startup attaching stops script_hook acting history snapshots page left_open load endings latency overhead growth_watch footprint owners peaks swap rescue top ranks pytest_plugin"
BENCHMARKS = {name: import_module(f"bench.{name}").run for name in NAMES.split()}
ON_GPU = ("latency", "overhead", "growth_watch", "footprint", "owners", "peaks", "swap", "rescue", "top")

for name in sys.argv[1:] or BENCHMARKS:
    if name not in BENCHMARKS:
        sys.exit(f"There is no benchmark {name!r}. Choose from: {', '.join(BENCHMARKS)}.")
    if name in ON_GPU and not shutil.which("nvidia-smi"):
        print(f"{name}: skipped, as it needs a GPU")
        continue
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            print(f"{name}: {BENCHMARKS[name](lab)}", flush=True)
        finally:
            lab.close()
