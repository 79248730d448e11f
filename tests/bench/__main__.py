import shutil
import sys
import tempfile
from pathlib import Path

from harness.lab import Lab

from . import (
    attaching,
    endings,
    footprint,
    history,
    latency,
    left_open,
    load,
    overhead,
    page,
    search,
    snapshots,
    startup,
)

MODULES = (search, startup, attaching, history, snapshots, page, left_open, load, endings, latency, overhead, footprint)
BENCHMARKS = {module.__name__.rpartition(".")[2]: module.run for module in MODULES}
ON_GPU = ("latency", "overhead", "footprint")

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
