"""Each stuck notebook is cured by its action, to the figure that an expert's remedy reaches."""

import pytest
from harness import MIB
from harness.advice import follow_holders
from harness.cases import CURES, REPORTS, Case
from harness.lab import rows
from harness.owners import assert_all_is_named


@pytest.mark.parametrize(("name", "cure", "expected"), CURES)
def test_case(gpu, name, cure, expected, record_property):
    case, kernel = Case(name), gpu.kernel()
    case.play(kernel, "cuda")
    ledger, holders = gpu.ledger(kernel.pid), gpu.holders(kernel.pid, 0)
    print(gpu.cli("holders", kernel.pid), ledger)
    assert sum(rows(ledger)) == ledger["total_bytes"] == gpu.nvml(kernel.pid)
    assert sum(holder["retained_bytes"] for holder in holders) == ledger["in_use_bytes"]
    assert_all_is_named(gpu, kernel.pid)
    assert not case.holder or case.holder in holders[0]["path"]

    action, *named = case.command(cure, holders)
    plan = gpu.json(action, kernel.pid, *named, "--dry-run")
    report = gpu.json(action, kernel.pid, *named, "--yes")
    after = gpu.nvml(kernel.pid)
    figures = [ledger["total_bytes"], plan["predicted_bytes"], report["freed_bytes"], after]
    record_property("stuck, predicted, freed, after", [figure // MIB for figure in figures])
    print(report)
    assert after <= (expected + 16) * MIB
    assert report["freed_bytes"] == ledger["total_bytes"] - after
    for step in report["steps"]:
        if step["predicted_bytes"] is not None and "exact size is unknown" not in (step["note"] or ""):
            assert abs(step["freed_bytes"] - step["predicted_bytes"]) <= max(32 * MIB, step["freed_bytes"] / 20), step

    kernel.run("import torch; ones = torch.ones(64, 64, device='cuda'); assert (ones @ ones).sum().item() == 64**3")
    if name == "models-in-turn":
        kernel.run("dist.all_reduce(ones)")


@pytest.mark.parametrize("name", REPORTS)
def test_a_public_report_is_cured_and_its_libraries_go_on_working(gpu, name):
    case, kernel = Case(name), gpu.kernel()
    case.play(kernel, "cuda")
    assert_all_is_named(gpu, kernel.pid)
    holders = gpu.holders(kernel.pid, 0)
    assert case.holder in holders[0]["path"]
    if case.cure:
        action, *named = case.command(case.cure, holders)
        report = gpu.json(action, kernel.pid, *named, "--yes")
        assert 256 * MIB <= report["freed_bytes"] == pytest.approx(report["predicted_bytes"], abs=32 * MIB)
    follow_holders(gpu, kernel.pid, 0)
    assert kernel.value(f"bool({case.keeps})")
