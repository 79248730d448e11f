"""A swap that cannot be done, or fails half way, leaves every tensor whole. The stand-in driver provides the failures."""

import itertools

from harness import MIB, until
from harness.skips import needs_cuda_build
from harness.swaps import SETUP, both_allocators, skipped, swap, swapped

pytestmark = needs_cuda_build()
DRIVER = "driver = ctypes.CDLL('libcuda.so.1'); driver.standin_host_bytes.restype = ctypes.c_uint64\n"
FAILING = """
def attempt(nth, **options):
    '''Whether the nth call of the driver was reached.'''
    driver.standin_fail_in(ctypes.c_uint64(nth))
    try: vramscope.swap("leak", **options)
    except vramscope.VramscopeError as error: assert "nothing was moved" in str(error) or "intact" in str(error), error
    return driver.standin_fail_in(ctypes.c_uint64(0)) == 0
"""


@both_allocators
def test_a_failure_of_any_call_loses_and_leaks_nothing(standin, allocator):
    code = (
        SETUP
        + DRIVER
        + FAILING
        + "leak = [take(20, 1), take(20, 2)]; vramscope.swap('leak'); vramscope.swap(back=True)"
    )
    script = standin.script(code, **standin.use_standin_runtime(), **allocator)
    before = standin.nvml(script.pid)
    for nth in itertools.count(1):
        failed = script.value(f"attempt({nth})")
        assert script.value("marks(*leak)") == [1, 2]
        failed |= script.value(f"attempt({nth}, back=True)")
        assert script.value("marks(*leak)") == [1, 2]
        script.run("attempt(0, back=True)")
        assert (standin.nvml(script.pid), script.value("driver.standin_host_bytes()")) == (before, 0)
        if not failed:
            break
    assert nth > 8
    script.run("del leak; torch.cuda.empty_cache()")
    assert standin.nvml(script.pid) == before - 40 * MIB


@both_allocators
def test_a_full_gpu_is_relieved_and_a_return_with_no_room_changes_nothing(standin, allocator):
    code = "leak = [take(100, 1), take(100, 2)]; filler = take(torch.cuda.mem_get_info()[0] // (20 * 2**20) * 20)"
    script = standin.script(SETUP + code, **standin.use_standin_runtime(), **allocator)
    assert swap(standin, script.pid, "leak")["freed_bytes"] == 200 * MIB
    script.run("more = take(60)")
    before = (standin.nvml(script.pid), script.value("list(map(place, leak))"))
    assert "no room for 200 MiB" in skipped(standin, script.pid, "leak", "--back")
    assert (standin.nvml(script.pid), script.value("list(map(place, leak))")) == before
    assert swap(standin, script.pid, "leak[0]", "--back")["restored_bytes"] == 100 * MIB
    assert (swapped(standin, script.pid), script.value("marks(*leak)")) == (100, [1, 2])


def test_a_gpu_that_cannot_use_host_ram_is_refused_and_no_longer_advised_to(standin):
    script = standin.script(SETUP + "leak = take(60)", **standin.use_standin_runtime())
    (standin.folder / "driver/no-host-access").touch()
    assert "could not read host RAM" in skipped(standin, script.pid, "leak")
    assert (standin.json("holders", script.pid)["recommended"], script.value("marks(leak)")) == (None, [7])


def test_a_client_that_is_killed_leaves_the_program_running_and_whole(standin):
    script = standin.script(SETUP + "leak = [take(60, at) for at in range(9)]", **standin.use_standin_runtime())
    script.run("import signal; caught = []; signal.signal(signal.SIGUSR1, lambda *_: caught.append(marks(*leak)))")
    script.send("while not os.path.exists('stop'): os.kill(os.getpid(), signal.SIGUSR1)")
    client = standin.command("swap", script.pid, "leak", "--yes")
    until(lambda: "swap" in standin.cli("log"))
    client.kill()
    standin.command("swap", script.pid, "leak", "--yes").wait()
    (standin.folder / "stop").touch()
    script.receive()
    assert (
        script.value("caught and all(one == list(range(9)) for one in caught)") and swapped(standin, script.pid) == 540
    )
