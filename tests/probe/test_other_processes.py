"""Python's functions for other processes, and the command line's hints, which are followed as they are printed."""

import re
import subprocess

import pytest
from harness import MIB

POOLED = "import raw_cuda as cuda; cuda.start(); cuda.churn(cuda.pool(), 32, -992)"
ARRAYS = "import numpy; table = {'a b': numpy.ones(2**22), 'c': numpy.ones(2**18)}; kept = numpy.ones(2**20)"


def test_a_script_reads_and_frees_another_process(standin):
    other, arrays, admin = standin.script(POOLED), standin.script(ARRAYS), standin.script("import vramscope")
    assert {other.pid, arrays.pid} <= {one["pid"] for one in admin.value("vramscope.ps()")}
    assert admin.value(f"vramscope.ledger(pid={other.pid})")[0]["cached_bytes"] == 992 * MIB
    assert admin.value(f"vramscope.owners(pid={other.pid})")["devices"][0]["unnamed_bytes"] == 0
    assert admin.value(f"vramscope.holders('cpu', pid={arrays.pid})")[0]["name"] == "table"
    assert admin.value(f"vramscope.drop(\"table['a b']\", device='cpu', pid={arrays.pid})")["freed_bytes"] == 32 * MIB
    assert arrays.value("[list(table), kept.sum()]") == [["c"], 2**20]
    report = admin.value(f"vramscope.cleanup(need_bytes=2**50, pids=[{other.pid}], dry_run=True)")
    assert (report["met"], standin.nvml(other.pid)) == (False, 1542 * MIB)
    assert admin.value(f"vramscope.cleanup(pids=[{other.pid}])")["met"]
    assert standin.nvml(other.pid) == 550 * MIB
    for call, cause in [
        ("reclaim(pid=2**22 + 1)", "no process"),
        ("cleanup(pids=[])", "selects no process"),
        ("cleanup(up_to='all')", "must be empty-cache"),
        ("holders(pid='1')", "whole number"),
    ]:
        with pytest.raises(AssertionError, match=f"VramscopeError: .*{cause}"):
            admin.run(f"vramscope.{call}")


def test_every_printed_command_can_be_pasted(lab):
    script = lab.script(f"{ARRAYS}\ntry: (lambda batch: 1 / 0)(numpy.ones(2**20))\nexcept Exception as e: error = e")
    text = lab.cli("holders", script.pid, "--device", "cpu", "--all")
    (command,) = re.findall(r"`(vramscope [^`]*)`", text)
    part = re.search(r"in (table\[.*?\])  \(Deleting: drop\)", text)[1]
    whole = re.search(r"Deleting: (drop) (var:kept)", text).expand(rf"\1 {script.pid} \2")
    for line in (command, f'vramscope drop {script.pid} "{part}" --device cpu', f"vramscope {whole} --device cpu"):
        assert lab.start(["sh", "-c", f"{line} --yes"], stdout=subprocess.PIPE).communicate()[0].startswith("Freed")
    assert sum(one["retained_bytes"] for one in lab.holders(script.pid)) <= 2 * MIB
