"""`%vram`, `vramscope install`, and cells' figures: what a notebook gets with no server."""

import shutil
import subprocess
import sys

import pytest
from harness import MIB
from harness.advice import commands_in
from harness.lab import SITE
from harness.parts import PROGRAMS

POOL = f"import sys; sys.path.append({str(PROGRAMS)!r}); import raw_cuda as cuda; cuda.start(); pool = cuda.pool()"


def test_it_shows_the_ledger_cells_and_map_and_frees_the_cache(standin):
    kernel = standin.kernel()
    kernel.run(POOL)
    kernel.run("cuda.churn(pool, 16, -1008)")
    shown = kernel.show("%vram")
    for form in (shown["text/plain"], shown["text/html"]):
        for part in (
            "Holds 1.5 GiB",
            "992 MiB can be freed",
            "Stranded",
            "+16 MiB",
            "In [2], peak ≥ 16 MiB",
            "Segments on GPU 0",
        ):
            assert part in form
    assert "█" * 28 + "░" * 28 in shown["text/plain"]
    assert "Would free 992 MiB" in kernel.show("%vram Empty_Cache --dry-run  # just asking")["text/plain"]
    assert "Freed 992 MiB" in kernel.show("%vram empty-cache")["text/html"]
    assert (standin.nvml(kernel.pid), kernel.value("len(Out)")) == (550 * MIB, 0)
    assert "nothing on GPU 1" in kernel.show("%vram --device 1")["stderr"]


def test_its_actions_work_on_the_cpu_and_only_reset_asks(lab):
    kernel = lab.kernel()
    kernel.run("import numpy; a, b, c = (numpy.ones(2**20) for _ in 'abc'); globals()['<b>$x$'] = numpy.ones(2**21)")
    kernel.run("(lambda batch: 1 / 0)(numpy.ones(2**22))", may_fail=True)
    for mistake, fix in [
        ("explode", "--help"),
        ("drop", "needs a holder"),
        ("drop 'a", "quotation"),
        ("drop nothing", "nothing"),
    ]:
        assert fix in kernel.show(f"%vram {mistake}")["stderr"]
    page = kernel.show("%vram")["text/html"]
    assert "last traceback → &lt;lambda&gt;() → batch" in page
    assert ("&lt;b&gt;$x$" in page, "<b>$" in page) == (True, False)
    assert "Freed 32 MiB" in kernel.show("%vram reclaim")["text/plain"]
    assert "Freed 16 MiB" in kernel.show("%vram drop a, b")["text/plain"]

    assert "--yes" in kernel.show("%vram reset")["stderr"]
    assert "You would lose" in kernel.show("%vram reset", answer="n")["text/plain"]
    assert kernel.value("'c' in globals()")
    assert "Freed 24 MiB" in kernel.show("%vram reset", answer=" Y")["text/plain"]
    assert "offload HOLDER" in kernel.show("%vram --help")["stdout"]


def test_terminal_ipython_prints_the_text_form(lab):
    cell = "%load_ext vramscope\nimport numpy; table = numpy.ones(2**20)\n%vram"
    child = lab.start([sys.executable, "-m", "IPython", "-c", cell], stdout=subprocess.PIPE, PYTHONPATH=SITE)
    assert "8 MiB  table" in child.communicate(timeout=100)[0]


def test_install_reaches_future_kernels_and_uninstall_leaves_no_trace(lab):
    ipython, names = lab.folder / "ipython", "sorted(globals())"
    lab.cli("install")
    lab.cli("install")
    lab.cli("uninstall")
    assert not ipython.exists()

    before = lab.kernel(attach=False).value(names)
    (ipython / "profile_other").mkdir()
    files = set(ipython.rglob("*"))
    assert len(lab.json("install")["files"]) == 2
    kernel = lab.kernel(attach=False)
    assert (lab.listed(kernel.pid)["attached"], kernel.value(names)) == (True, before)
    assert "Holds 0 B" in kernel.show("%vram")["text/plain"]
    lab.cli("uninstall")
    assert {file for file in ipython.rglob("*") if "history" not in file.name} <= files
    assert lab.listed(lab.kernel(attach=False).pid) is None
    assert "Nothing was installed" in lab.cli("uninstall")


def test_a_kernel_still_starts_after_vramscope_was_removed(lab):
    copy = shutil.copytree(SITE, lab.folder / 'it\'s "here" é', ignore=shutil.ignore_patterns("share"))
    assert lab.start([copy / "bin/vramscope", "install"]).wait() == 0
    assert lab.listed(lab.kernel(attach=False).pid)["attached"]
    shutil.rmtree(copy)
    (lab.folder / "ipython/profile_default/startup/50-mine.py").write_text("mine = 1")
    assert lab.kernel(attach=False).value("(mine, hasattr(__import__('sys'), 'last_value'))") == (1, False)


def test_a_file_that_is_not_ours_is_neither_replaced_nor_removed(lab):
    file = lab.folder / "ipython/profile_default/startup/00-vramscope.py"
    file.parent.mkdir(parents=True)
    file.write_text("mine = 1")
    assert "Rename that file" in lab.fails("install")
    lab.cli("uninstall")
    assert file.read_text() == "mine = 1"


def test_advice_names_the_magic_and_no_command(lab):
    kernel = lab.kernel()
    kernel.run("import numpy; kept = numpy.ones(2**22); other = numpy.ones(2**22)")
    assert "no safe action to recommend" in kernel.show("%vram")["text/plain"]
    kernel.run("numpy.ones(2**22)")
    assert "`%vram reclaim` does that" in kernel.show("%vram")["text/plain"]
    assert "`%vram` lists the holders" in kernel.show("%vram drop missing")["stderr"]
    assert commands_in(kernel.show("%vram drop other")["text/plain"], "%vram") == [["reclaim"]]


@pytest.mark.parametrize(
    ("code", "command", "named"),
    [
        ("import tempfile; x = [big(), tempfile.TemporaryDirectory()]", "drop x", "finalizer of a TemporaryDirectory"),
        ("import queue; x = queue.Queue(); x.put(big()); x.put(1)", "clear x.queue", "2 queued items"),
        ("import torch; x = torch.nn.Sequential(torch.nn.Linear(999, 999), torch.nn.ReLU())", "clear x", "2 layers"),
    ],
)
def test_it_asks_when_more_would_go_than_was_typed(lab, code, command, named):
    kernel = lab.kernel()
    kernel.run(f"import numpy\ndef big(): return numpy.ones(2**20)\n{code}")
    held = lab.holders(kernel.pid)[0]["retained_bytes"]
    assert named in kernel.show(f"%vram {command}", answer="n")["text/plain"]
    assert lab.holders(kernel.pid)[0]["retained_bytes"] == held
    assert "Freed" in kernel.show(f"%vram {command}", answer="y")["text/plain"]
