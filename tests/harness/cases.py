import re
import shlex
from pathlib import Path

from .skips import require_package

FOLDER = Path(__file__).parent.parent / "cases"

# The action that cures each case, and NVML's MiB after the expert's remedy (H200, driver 580, PyTorch 2.11).
CURES = [
    ("interrupted-training", "reclaim", 806),
    ("lightning-interrupted", "reclaim", 742),
    ("oom-traceback", "reclaim", 518),
    ("displayed-then-deleted", "reclaim", 610),
    ("library-caches", "reclaim", 766),
    ("autocast-cache", "reclaim", 708),
    ("pycuda-other-thread", "reclaim", 518),
    ("three-libraries", "empty-cache", 518),
    ("fragmented", "compact", 680),
    ("summed-loss", "drop total", 710),
    ("summed-loss", "reset", 710),
    ("optimizer-outlives-model", "drop optimizer", 806),
    ("optimizer-outlives-model", "reset", 806),
    ("view-pins-base", "drop first_rows", 612),
    ("view-pins-base", "reset", 612),
    ("models-in-turn", "reset", 1562),
    ("import-error-frames", "drop", 610),
    ("signal-handler", "offload", 520),
    ("autograd-hook-cycle", "offload", 610),
]
REPORTS = sorted(f"reports/{file.stem}" for file in (FOLDER / "reports").glob("*.py"))


class Case:
    def __init__(self, name):
        head, *cells = re.split(r"^# %%", (FOLDER / f"{name}.py").read_text(), flags=re.M)
        self.cells = [cell for cell in cells if not cell.startswith(" remedy")]
        self.needs_gpu = "needs: gpu" in head
        fields = dict(re.findall(r"^(holder|keeps|cure|imports): (.*)", head, flags=re.M))
        self.holder, self.keeps, self.cure = (fields.get(name, "") for name in ("holder", "keeps", "cure"))
        self.package = fields.get("imports", "torch")

    def play(self, kernel, device):
        require_package(self.package)
        kernel.run(f"DEVICE = {device!r}")
        for cell in self.cells:
            kernel.run(cell, may_fail=True)

    def command(self, cure, holders):
        """The cure's words, with the case's holder where it takes one and names none."""
        named = [holder["id"] for holder in holders if self.holder in holder["path"]]
        return [cure, named[0]] if cure in ("drop", "offload") else shlex.split(cure)
