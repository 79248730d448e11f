from harness.plugin_runs import check_limits


def test_the_plugin_fails_the_same_tests_on_a_gpu(gpu):
    check_limits(gpu, "-p", "no:benchmark", device="cuda")
