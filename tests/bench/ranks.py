"""`report` on 2 and on 64 snapshots of 77 MB each. They are links to one file, so all come from the page cache."""

import os

from harness.snapshots import unpacked

from .snapshots import cost


def run(lab):
    # In a child, since what a command has resident starts from its parent's.
    if not (child := os.fork()):
        (lab.folder / "one").write_bytes(unpacked("gpt2-long"))
        os._exit(0)
    os.waitpid(child, 0)
    names = [f"rank{rank}.pickle" for rank in range(64)]
    for name in names:
        os.link(lab.folder / "one", lab.folder / name)
    figures = {count: cost(lab, ["vramscope", "report", *names[:count]]) for count in (2, 64)}
    return "; ".join(f"{count} files {seconds:.1f} s, {mib:.0f} MiB" for count, (seconds, mib) in figures.items())
