"""A clean suite of 300 tests that each train a small model, with and without `--vramscope`, in turn. It takes the GPU if
there is one. The time is pytest's own, from its start of the session."""

import re
import subprocess
import sys
from statistics import median

from harness.lab import SITE

PAIRS = 9
SUITE = """import pytest, torch
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
@pytest.mark.parametrize("seed", range(300))
def test_learns(seed):
    model, x = torch.nn.Linear(256, 256, device=DEVICE), torch.randn(256, 256, device=DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(20): optimizer.zero_grad(); (loss := model(x).square().mean()).backward(); optimizer.step()
    assert loss < 1
"""


def seconds(lab, *flags):
    run = lab.start(
        [sys.executable, "-m", "pytest", "-q", "test_clean.py", *flags], None, subprocess.PIPE, PYTHONPATH=SITE
    )
    return float(re.search(r"300 passed.* in ([\d.]+)s", run.communicate()[0])[1])


def run(lab):
    (lab.folder / "test_clean.py").write_text(SUITE)
    pairs = [(seconds(lab), seconds(lab, "--vramscope")) for _ in range(PAIRS)]
    return f"{median(on / off for off, on in pairs) - 1:+.1%}, from these pairs of seconds: {pairs}"
