from harness.plugin_runs import check_limits, run


def test_the_plugin_fails_the_same_tests_on_a_gpu(gpu):
    check_limits(gpu, "-p", "no:benchmark", device="cuda")


PLUGGABLE = """
import rmm.allocators.torch, torch
torch.cuda.memory.change_current_allocator(rmm.allocators.torch.rmm_torch_allocator)
KEPT = []
def test_clean(): torch.ones(2**24, device="cuda")
def test_leaks(): KEPT.append(torch.ones(2**24, device="cuda"))
"""


def test_under_rmms_allocator_a_leak_is_found_and_a_peak_limit_does_not_pass(gpu):
    text = run(gpu, "--vramscope", "--vramscope-max-leak=4MiB", suite=PLUGGABLE)
    assert "64 MiB  test_suite.py::test_leaks" in text and "1 failed, 1 passed" in text, text
    text = run(gpu, "--vramscope", "--vramscope-max-peak=4GiB", suite=PLUGGABLE)
    assert "pluggable allocator" in text and "2 failed" in text, text
