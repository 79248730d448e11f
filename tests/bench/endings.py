"""Programs that exit, fork or are interrupted while they are read, on each CPython. It gets those with micromamba."""

import subprocess

from harness.endings import try_endings
from harness.lab import ROOT

VERSIONS = ("3.10", "3.11", "3.12", "3.13", "3.14", "3.15")
PROGRAMS = 220


def run(lab):
    lab.use_standin(refuses=False)
    lines = []
    for seed, version in enumerate(VERSIONS):
        folder = ROOT / ".tools/more-pythons" / version
        if not folder.exists():
            subprocess.run(
                ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", f"python={version}"], check=True
            )
        changed, answers = try_endings(lab, folder / "bin/python", PROGRAMS, seed)
        lines.append(f"{version}: {len(changed)} of {PROGRAMS} ended otherwise {changed[:3]}; answers {dict(answers)}")
    return "\n  ".join(lines)
