"""The stuck notebooks that need no GPU, on the `cpu` device."""

from importlib.metadata import version

import psutil
import pytest
from harness import MIB
from harness.advice import code_in, commands_in, follow_holders
from harness.cases import CURES, REPORTS, Case
from harness.skips import skip_for_version


@pytest.mark.parametrize(("name", "cure"), [(name, cure) for name, cure, _ in CURES if not Case(name).needs_gpu])
def test_case(lab, name, cure):
    case, kernel = Case(name), lab.kernel()
    case.play(kernel, "cpu")
    holders = lab.holders(kernel.pid)
    print(lab.cli("holders", kernel.pid, "--device", "cpu"))
    assert case.holder in holders[0]["path"]
    assert holders[0]["retained_bytes"] >= 500 * MIB

    action, *named = case.command(cure, holders)
    if action == "offload":
        assert "offload" not in lab.fails("drop", kernel.pid, *named, "--device", "cpu", "--yes")
        return
    resident = psutil.Process(kernel.pid).memory_info().rss
    report = lab.json(action, kernel.pid, *named, "--device", "cpu", "--yes")
    assert report["freed_bytes"] == report["predicted_bytes"] >= holders[0]["retained_bytes"]
    assert (report["remaining"], report["measured_by"]) == ([], "allocator")
    # Blocks of 16 MiB may stay with malloc.
    assert name == "summed-loss" or resident - psutil.Process(kernel.pid).memory_info().rss >= 450 * MIB
    kernel.run("assert torch.ones(3).sum() == 3")


@pytest.mark.parametrize("name", REPORTS)
def test_a_public_report_is_cured_and_its_libraries_go_on_working(lab, name):
    if "bytecode-hook" in name and version("torch").startswith("2.1."):
        skip_for_version("this PyTorch has no bytecode hook")
    case, kernel = Case(name), lab.kernel()
    if "traced" in name and not kernel.value("hasattr(__import__('torch').jit, 'trace')"):
        skip_for_version("this PyTorch has no TorchScript")
    case.play(kernel, "cpu")
    holders = lab.holders(kernel.pid)
    assert case.holder in holders[0]["path"]
    assert case.holder in (text := lab.cli("holders", kernel.pid, "--device", "cpu"))
    assert ([words[0] for words in commands_in(text)] == ["reclaim"]) == (case.cure == "reclaim"), text
    if case.cure:
        action, *named = case.command(case.cure, holders)
        report = lab.json(action, kernel.pid, *named, "--device", "cpu", "--yes")
        # In PyTorch 2.1, the graph of `mean` also saves its input.
        expected = 264 if "replay" in name and version("torch").startswith("2.1.") else 256
        assert report["freed_bytes"] // MIB == report["predicted_bytes"] // MIB == expected
    follow_holders(lab, kernel.pid)
    assert kernel.value(f"bool({case.keeps})")


def test_the_line_that_cuts_a_buffers_graph_works_and_keeps_its_values(lab):
    case, kernel = Case("reports/replay-buffer-graph"), lab.kernel()
    case.play(kernel, "cpu")
    (line,) = code_in(lab.cli("holders", kernel.pid, "--device", "cpu"))
    kernel.run(f"{line};")
    assert lab.holders(kernel.pid)[0]["retained_bytes"] < MIB
    assert kernel.value(f"bool({case.keeps})")


def test_hooks_that_share_their_memory_are_one_row_that_offers_to_remove_them(lab):
    case, kernel = Case("reports/hooks-left-by-error"), lab.kernel()
    case.play(kernel, "cpu")
    (remedy,) = lab.holders(kernel.pid)[0]["main_part"]["remedies"]
    assert f"{remedy['action']} {remedy['part']}" == case.cure
