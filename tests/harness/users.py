"""Other Unix users, which only root can be."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from .lab import Lab

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be other users")


@contextmanager
def shared_lab():
    """A lab that anyone can enter, with the usual run directories, and two users that are this test's alone."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        lab = Lab(Path(folder))
        lab.folder.chmod(0o777)
        del lab.environment["VRAMSCOPE_RUN_DIR"]
        lab.ada, lab.bob = (
            {"as_user": uid, "XDG_STATE_HOME": f"{folder}/{uid}", "IPYTHONDIR": f"{folder}/{uid}"}
            for uid in (3_000_000 + 2 * os.getpid(), 3_000_001 + 2 * os.getpid())
        )
        yield lab
        lab.close()
        for user in (lab.ada, lab.bob):
            shutil.rmtree(f"/tmp/vramscope-{user['as_user']}", ignore_errors=True)
