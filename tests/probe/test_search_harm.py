"""The search does no harm. Each test is a way in which a naive one does."""

import re

import psutil
import pytest
from harness import MIB, until

BUSY = """
import gc, sys, threading, torch, vramscope
sys.setswitchinterval(1e-5)
stop = threading.Event()
def search():
    global searches
    while not stop.is_set():
        vramscope.holders("cpu"); searches += 1
searches = 0
thread = threading.Thread(target=search); thread.start()
"""


def test_it_runs_no_finalizer_on_its_thread_and_leaves_the_collector_as_it_was(lab):
    script = lab.script("""
import gc, numpy, threading
threads = []
class Noisy:
    def __del__(self): threads.append(threading.get_ident())
gc.collect(); gc.set_threshold(50, 1, 1)
for _ in range(5):
    cycle = Noisy(); cycle.me, cycle.data = cycle, numpy.ones(2**17)
del cycle
""")
    for _ in range(3):
        assert lab.holders(script.pid)[0]["id"] == "garbage-with-finalizers"
    assert script.value("[gc.get_threshold()[0], gc.isenabled()]") == [50, True]
    assert script.value("(gc.collect(), threads == [threading.get_ident()] * 5)[1]")


# Naming such a key must not make PyO3 load a class, which it does without the GIL.
KEYED = """
import torch, weakref
class Key: pass
key = Key(); tables = {key: torch.ones(2**20)}, weakref.WeakKeyDictionary({key: torch.ones(2**20)})
"""


SCRIPTED = "import torch; traced = torch.jit.trace(lambda x: x + 1, torch.ones(2))\n"


@pytest.mark.parametrize("heap", ["", KEYED, SCRIPTED], ids=["plain", "keyed", "scripted"])
def test_objects_that_die_during_searches_die_on_their_own_thread_at_once(forker, heap):
    code = """
places = set()
class Noisy:
    def __init__(self): self.data = torch.ones(9)
    def __del__(self): places.add(threading.get_ident())
late = 0
while searches < 15:
    doomed = Noisy(); seen = weakref.ref(doomed); del doomed
    late += seen() is not None
stop.set(); thread.join()
"""
    assert forker(heap + BUSY + code, "[late, places == {threading.get_ident()}]") == [0, True]


def test_it_never_shares_a_half_built_tuple(forker):
    code = "built = 0\nwhile searches < 15: built += len(tuple(torch.ones(1) for _ in range(50)))\nstop.set(); thread.join()"
    assert forker(BUSY + code, "built % 50") == 0


def test_it_is_safe_beside_backward_and_zero_grad_and_changes_no_result(forker):
    code = """
def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(20)])
    for _ in range(30):
        model.zero_grad()
        model(torch.randn(64)).relu().sum().backward()
        [parameter.grad for parameter in model.parameters()]
    return model[0].weight.grad.sum().item()
results = set()
while searches < 40: results.add(train())
stop.set(); thread.join(); results.add(train())
"""
    assert forker(BUSY + code, "len(results)") == 1


@pytest.mark.parametrize("work", ["gradients", "storages", "views", "containers"])
def test_it_survives_whatever_the_program_is_doing_to_its_tensors(forker, work):
    code = f"while searches < 12 and thread.is_alive(): workloads.{work}()\nstop.set(); thread.join()"
    assert forker("import workloads" + BUSY + code, "searches") >= 12


def test_asking_views_for_their_gradients_warns_nobody_and_leaves_the_filters(forker):
    code = """
import torch, vramscope, warnings
leaf = torch.ones(2**21).view(2, -1).requires_grad_()
inner, kept = leaf[0], leaf[1]
kept.retain_grad(); (kept * 2).sum().backward()
with warnings.catch_warnings(record=True) as seen:
    warnings.simplefilter("always")
    filters = list(warnings.filters)
    paths = str(vramscope.holders("cpu"))
    is_unchanged = warnings.filters == filters
"""
    assert forker(code, "[len(seen), is_unchanged, 'leaf.grad' in paths, 'kept.grad' in paths]") == [
        0,
        True,
        True,
        True,
    ]


def test_a_running_frames_variable_does_not_outlive_its_del(lab):
    script = lab.script("import numpy, sys, weakref")
    script.send("""
def hold():
    data = numpy.ones(2**20); seen = weakref.ref(data)
    sys.stdin.readline()
    del data
    return seen() is None
assert hold()
""")
    until(lambda: lab.holders(script.pid)[0]["path"] == "main thread → hold() → data")
    script.run("the line that the function waits for")


def test_it_runs_no_unpack_hook_and_so_no_checkpointed_forward_pass(forker):
    code = """
from torch.utils.checkpoint import checkpoint
norm, unpacked = torch.nn.BatchNorm1d(512), []
loss = checkpoint(norm, torch.randn(1024, 512, requires_grad=True), use_reentrant=False).sum()
with torch.autograd.graph.saved_tensors_hooks(lambda t: [t.detach()], lambda packed: unpacked.append(1) or packed[0]):
    other = torch.ones(1, requires_grad=True).expand(2**21).exp().sum()
"""
    paths, batches, unpacked = forker(code, "[list(found()), norm.num_batches_tracked.item(), unpacked]")
    assert ("other → autograd graph" in paths, batches, unpacked) == (True, 1, [])


def test_it_runs_none_of_the_users_code(forker):
    code = """
calls = []
def spy(name, result=None):
    return lambda *arguments: calls.append(name) or result
class Meta(type):
    def __getattribute__(cls, name): calls.append(name); return type.__getattribute__(cls, name)
class Nosy(metaclass=Meta):
    __getattribute__, __repr__, __eq__, __len__, __call__ = map(spy, ["getattr", "repr", "eq", "len", "call"])
    __hash__, __class__ = spy("hash", 1), property(spy("class"))
class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        calls.append(function); return super().__torch_function__(function, types, args, kwargs or {})
    shape = grad = property(spy("property"))
class Array(numpy.ndarray):
    base = nbytes = property(spy("property"))
class Listy(list):
    __iter__ = __getitem__ = __len__ = spy("list")
class Lazy(types.ModuleType):
    __getattr__ = spy("module")
nosy = Nosy(); nosy.data = big().as_subclass(Subclass)
table = {Nosy(): Listy([numpy.ones(2**20).view(Array)])}
sys.modules["lazy"] = Lazy("lazy"); signal.signal(signal.SIGUSR1, Nosy())
calls.clear()
"""
    paths, calls = forker(code, "[sorted(found()), list(map(str, calls))]")
    assert ([re.sub(r" \w+>", ">", path) for path in paths], calls) == (["nosy.data", "table[<Nosy>][0]"], [])


def test_it_gives_no_warning_and_imports_nothing(lab):
    script = lab.script("""
import sys, torch, warnings
warnings.simplefilter("error")
inner = torch.ones(2**20, requires_grad=True) * 2
before = set(sys.modules)
""")
    assert "inner" in lab.holders(script.pid)[0]["path"]
    assert script.value("sorted(set(sys.modules) - before)") == []


def test_it_keeps_nothing_alive(forker):
    code = """
from torch.multiprocessing.reductions import StorageWeakRef
gc.disable()
leaf = big().requires_grad_(); loss = leaf.exp().sum(); seen = [weakref.ref(leaf), StorageWeakRef(leaf.untyped_storage())]
assert found()
del leaf, loss
"""
    assert forker(code, "[[seen[0]() is None, seen[1].expired()], found()]") == [[True, True], {}]


def test_a_signal_handler_runs_after_the_walk_and_its_error_is_the_programs_own(forker):
    code = """
heap, seen = [torch.ones(1) for _ in range(20000)], []
def ring(*_): raise TimeoutError
signal.signal(signal.SIGALRM, ring)
for delay in (0.0002, 0.002, 0.02, 0.05, 0.1):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        for _ in range(20): vramscope.reclaim("cpu")
    except TimeoutError:
        seen.append(len(found()))
"""
    assert forker(code, "[seen, len(vramscope.holders('cpu')) > 0]") == [[0] * 5, True]


YIELDING = """
class Lazy(torch.Tensor):
    def __new__(cls): return torch.Tensor._make_subclass(cls, torch.ones(4), dispatch_sizes_strides_policy="sizes")
    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        calls.append(time.sleep(0.01))
        return (4,) if "size" in str(function) else 1
import time
kept, calls = Lazy(), []
"""


def test_a_subclasss_dispatch_is_not_run_in_the_middle_of_a_half_built_tuple(forker):
    code = "while searches < 6: built = tuple(time.sleep(0.001) for _ in range(3))\nstop.set(); thread.join()"
    assert forker(YIELDING + BUSY + code, "len(built), len(calls)") == [3, 0]


@pytest.mark.parametrize("spare_mib", [1, 4, 16, 64, 128, 256])
def test_a_search_that_cannot_get_memory_stops_short_and_the_program_lives(lab, spare_mib):
    script = lab.script(
        "import numpy, resource; heap = [{'rows': [n]} for n in range(10**6)]; data = numpy.ones(2**20)"
    )
    script.run("views = [data[n:] for n in range(10**5)]")
    lab.holders(script.pid)
    limit = psutil.Process(script.pid).memory_info().vms + spare_mib * MIB
    script.run(f"resource.setrlimit(resource.RLIMIT_AS, ({limit}, resource.RLIM_INFINITY))")
    found = lab.json("holders", script.pid, "--device", "cpu")
    assert (
        "could not get enough RAM" in found["incomplete"] if found["incomplete"] else found["in_use_bytes"] >= 8 * MIB
    )
    lab.command("reclaim", script.pid, "--device", "cpu", "--yes").communicate()
    assert script.value("len(heap)") == 10**6


def test_it_does_not_make_a_copy_on_write_tensor_copy_its_memory(lab):
    script = lab.script("import torch; x = torch.ones(2**22)")
    if not script.value("hasattr(torch, '_lazy_clone')"):
        pytest.skip("This PyTorch has no copy-on-write tensors.")
    script.run("clone = torch._lazy_clone(x)")
    lab.cli("holders", script.pid, "--device", "cpu")
    assert script.value("list(map(torch._C._is_cow_tensor, [x, clone]))") == [True, True]
