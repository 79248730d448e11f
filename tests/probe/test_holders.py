"""The holder search, on the `cpu` device: the ways in which memory is held, and the names that they get."""

import pytest
from harness import MIB
from harness.awkward import pythons
from harness.skips import skip_for_version

# Code that holds 8 MiB, and the path by which it does.
WAYS = {
    "x = {'a': [1, (big(),)]}": "x['a'][1][0]",
    "x = types.SimpleNamespace(inner=collections.deque([0, big()]))": "x.inner[1]",
    "class A: __slots__ = ('slot',)\nx = A(); x.slot = big()": "x.slot",
    "class A: table = big()\nx = A()": "A.table",
    "def make():\n    class A: table = big()\n    return A()\nx = make()": "x.__class__.table",
    "x = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Embedding(2**11, 2**10))": "x[1].weight",
    "def make(table):\n    def look(): return table\n    return look\nx = make(big())": "x → look() → table",
    "def f(table=big()): pass": "f.__defaults__[0]",
    "x = functools.partial(print, end=big())": "x.keywords['end']",
    "def load(unused=None):\n    del unused; data = big(); yield lambda: data\nx = load(); next(x)": "x → load() → data",
    "async def job():\n    data = big(); await asyncio.sleep(0)\nx = job(); x.send(None)": "x → job() → data",
    "@functools.cache\ndef load(n): return big()\nload(1); alias = [load]": "load() cache",
    "class A:\n    def hook(self): pass\nx = A(); x.t = big(); x = x.hook": "x → A.hook() → self.t",
    "x = threading.local(); x.buffer = big()": "x.buffer",
    "x = numpy.empty(2, object); x[1] = {'a': numpy.ones(2**20)}": "x[1]['a']",
    "x = numpy.ones(2**20)[:3]": "x",
    "x = big().numpy()": "x.base",
    "x = torch.from_numpy(numpy.ones(2**20))": "x",
    "x = big().untyped_storage()": "x",
    "x = torch.jit.script(torch.nn.Embedding(2**11, 2**10)); x = x._c": "x",
    "def make(t): return functools.cache(lambda: t)\nx = make(big())": "x.__wrapped__ → <lambda>() → t",
    "x = numpy.zeros(3, [('n', 'u1'), ('t', object)]); x['t'][2] = [big()]": "x[2][0]",
    "x = {big()}": "x",
    "x = torch.sparse_coo_tensor(torch.zeros(1, 1), torch.ones(1, 2**21), check_invariants=False)": "x",
    "x = torch.ones(1, requires_grad=True).expand(2**21).exp().sum()": "x → autograd graph",
    "x = torch.ones(1).expand(2**21).requires_grad_(); (x * 2).sum().backward()": "x.grad",
    "x = [big()]; gc.freeze()": "x[0]",
    "sys.modules['lib'] = types.ModuleType('lib'); sys.modules['lib'].CACHE = {3: big()}": "lib.CACHE[3]",
    "def f():\n    t = big(); 1 / 0\ntry: f()\nexcept Exception as e: x = [e]": "x[0] → f() → t",
    "atexit.register(functools.partial(id, big()))": "atexit entry partial.args[0]",
    "def save(state): pass\natexit.register(save, state=big())": "atexit entry save.kwargs['state']",
    "import ctypes; ctypes.pythonapi.Py_IncRef(ctypes.py_object(functools.partial(id, big())))": (
        "held from native code → partial.args[0]"
    ),
    "signal.signal(signal.SIGUSR1, (lambda t: lambda *_: t)(big()))": "SIGUSR1 handler → <lambda>() → t",
    "gc.disable(); x = [big()]; x.append(x); del x": "uncollected garbage",
    "def work(e):\n    batch = big(); e.set(); threading.Event().wait()\n"
    "e = threading.Event(); threading.Thread(target=work, args=(e,), name='loader', daemon=True).start(); e.wait()": (
        "thread loader → work() → batch"
    ),
    "class F(torch.autograd.Function):\n"
    "    @staticmethod\n"
    "    def forward(ctx, a): ctx.save_for_backward(big()); return a + 1\n"
    "x = F.apply(torch.ones(1, requires_grad=True))": "x → autograd graph",
}


@pytest.mark.parametrize("code", WAYS, ids=WAYS.values())
def test_a_way_to_hold_memory(forker, code):
    if "jit.script" in code and not forker("", "hasattr(torch.jit, 'script')"):
        skip_for_version("this PyTorch has no TorchScript")
    holders = forker(code, "found()")
    assert {path: holder["retained_bytes"] // MIB for path, holder in holders.items()} == {WAYS[code]: 8}


def test_memory_is_counted_once_and_shared_memory_is_a_joint_entry(forker):
    code = "whole = big(); a = [whole[:9], big(2)]; b = whole.numpy(); del whole; c = big(4); alias = c"
    holders = forker(code, "vramscope.holders('cpu')")
    listed = [(holder["shared_by"] or holder["id"], holder["retained_bytes"] // MIB) for holder in holders[:3]]
    assert listed == [(["var:a", "var:b"], 8), (["var:alias", "var:c"], 4), ("var:a", 2)]
    assert holders[0]["prevention"] is None
    reports = forker(code, "[vramscope.drop(*names, device='cpu', dry_run=True) for names in ('a', 'b', 'ab')]")
    assert [report["predicted_bytes"] // MIB for report in reports] == [2, 0, 10]
    assert "shared with: b" in reports[0]["notes"][0]


def test_a_native_reference_beside_a_variable_makes_a_joint_entry(forker):
    (holder,) = forker(
        "import ctypes; x = [big()]; ctypes.pythonapi.Py_IncRef(ctypes.py_object(functools.partial(id, x)))", "found()"
    ).values()
    assert (holder["shared_by"], holder["droppable"]) == (["native:partial", "var:x"], False)


def test_an_error_in_a_log_handler_is_not_held_by_every_logger_in_turn(forker):
    code = """
import logging.handlers
logging.root.addHandler(logging.handlers.BufferingHandler(9))
try: (lambda batch: 1 / 0)(big())
except Exception: logging.exception("failed")
"""
    joint, *members = forker(code, "vramscope.holders('cpu')")
    large = [member for member in members if member["reachable_bytes"] >= MIB]
    assert "buffer[0].exc_info" in joint["path"]
    assert (joint["droppable"], "libraries" in joint["shared_by"], len(large) < 20) == (False, True, True)


def test_a_holder_explains_itself(forker):
    code = "rows = [big(1).view(-1, 4)[0] for _ in range(20)]; total = torch.ones(1, requires_grad=True).expand(2**20).exp().sum()"
    holders = forker(code, "(found(), rows.append(big(3)), found())[2]")
    rows, total = holders["rows"], holders["total → autograd graph"]
    assert (rows["tensor_count"], rows["growth_bytes"], total["growth_bytes"]) == (21, 3 * MIB, 0)
    assert rows["shapes"][1] == {"dtype": "float32", "shape": [4], "count": 20}
    assert [(part["path"], part["count"]) for part in rows["parts"]] == [("rows[*]", 21)]
    assert ("views" in rows["why"], rows["prevention"]) == (True, None)
    assert total["prevention"] == "total = total.detach()  # only if no backward pass will use it"


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("x = big()[:4]", "x = x.clone()"),
        ("x = numpy.ones((1024, 1024))[:4, :4]", "x = x.copy()"),
        ("x = torch.nn.Parameter(big()[:4])", None),
        ("x = big()[:4].requires_grad_()", None),
        ("x = big().share_memory_()[:4]", None),
        ("x = big()[:4]; x.label = 'cat'", None),
        ("x = numpy.ones((1024, 1024), order='F')[:4, :4]", None),
        ("x = torch.frombuffer(bytearray(2**23), dtype=torch.uint8)[:4]", None),
    ],
)
def test_a_copy_is_suggested_only_where_it_would_behave_as_the_view_does(forker, code, line):
    (holder,) = forker(f"import numpy; {code}", "found()").values()
    assert ("keeps views" in holder["why"], holder["prevention"]) == (True, line)


@pytest.mark.parametrize("call", ["total.backward()", "grad(total, w)"])
def test_no_line_detaches_a_sum_that_running_code_may_yet_differentiate(forker, call):
    code = "from torch.autograd import grad; w = torch.ones(1, requires_grad=True); total = w.expand(2**20).exp().sum()"
    holder = forker(f"{code}; holder = found()['total → autograd graph']; {call}", "holder")
    assert ("autograd graph" in holder["why"], holder["prevention"]) == (True, None)


def test_a_holder_keeps_its_cause_when_a_second_root_reaches_it(forker):
    (holder,) = forker(
        "rows = [big()[:4] for _ in range(4)]; owner = types.SimpleNamespace(rows=rows)", "found()"
    ).values()
    assert (holder["kind"], "This holder keeps views" in holder["why"]) == ("joint", True)


def test_a_cycle_through_a_graph_is_named_by_its_function(forker):
    code = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): ctx.out = x * big(); return ctx.out
Square.apply(torch.ones(1, requires_grad=True))
"""
    (path,) = forker(code, "list(found())")
    assert "SquareBackward" in path


def test_the_growth_of_a_holder_is_never_shown_on_one_of_its_parts(lab):
    script = lab.script("import numpy, types; service = types.SimpleNamespace(weights=numpy.ones(2**21))")
    script.run("service.seen = [numpy.ones(2**20) for _ in range(9)]")
    lab.holders(script.pid)
    script.run("del service.seen[1:]")
    rows = [" ".join(line.split()) for line in lab.cli("holders", script.pid, "--device", "cpu").splitlines()]
    assert "24 MiB service (−64 MiB since the last search)" in rows
    assert "16 MiB in service.weights" in rows


def test_like_siblings_fold_into_one_line(forker):
    code = """
trainer = types.SimpleNamespace(model=torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(8)]))
trainer.optimizers = [torch.optim.Adam(trainer.model.parameters(), amsgrad=True)]
trainer.model(torch.ones(512)).sum().backward(); trainer.optimizers[0].step()
"""
    ((path, holder),) = forker(code, "found()").items()
    assert path == "trainer.optimizers[0].state"
    paths, parts = [], holder["parts"]
    for part in parts:
        paths.append(part["path"])
        parts += part["parts"]
    assert "trainer.optimizers[0].state[*]['exp_avg']" in paths
    assert len(paths) < 20


@pytest.mark.parametrize(("link", "hop"), [("[x]", "[0]"), ("types.SimpleNamespace(next=x)", ".next")])
def test_a_chain_a_million_deep(forker, link, hop):
    holders = forker(f"x = big()\nfor _ in range(10**6): x = {link}", "found()")
    assert list(holders) == [f"x{hop * 4} … {hop * 4}"]


def test_the_default_time_limit_is_ten_seconds(lab):
    script = lab.script("from vramscope import _search_context", VRAMSCOPE_SEARCH_SECONDS="")
    assert script.value("_search_context._seconds()") == 10


def test_a_search_that_runs_out_of_time_says_so(lab):
    script = lab.script("heap = [[n] for n in range(10**6)]", VRAMSCOPE_SEARCH_SECONDS="0.001")
    assert "VRAMSCOPE_SEARCH_SECONDS" in lab.json("holders", script.pid, "--device", "cpu")["incomplete"]
    assert "ended early" in lab.cli("holders", script.pid, "--device", "cpu")


@pytest.mark.parametrize("python", pythons().values(), ids=pythons())
def test_frames_are_read_on_every_python_at_hand(lab, python):
    """Frames differ most between versions. These environments have no NumPy, so an adapter supplies the arrays."""
    script = lab.script(python=python)
    code = """
import threading, vramscope
from vramscope import _adapters
class Array: pass
class Adapter(_adapters.base.Adapter):
    name = needs = "__main__"
    def array_types(self): return [Array]
    def describe(self, array): return _adapters.base.Buffer("test", None, id(array) * 2**10, 8, 8, (8,), "uint8"), []
_adapters.ADAPTERS.append(Adapter())
def failing(gone, shared):
    del gone; plain = Array(); (lambda: shared); 1 / 0
def paused(gone=None):
    del gone; data = Array(); yield
class Box: pass
import atexit; atexit.register(id, Array())
box = Box(); box.field = Array(); local = threading.local(); local.own = Array()
try: failing(0, Array())
except Exception as caught: error = caught
generator = paused(); next(generator)
def running(shared):
    (lambda: shared)
    return [path for holder in vramscope.holders("cpu") for path in ends(holder)]
def ends(row): return [path for part in row["parts"] for path in ends(part)] or [row["path"]]
_result = running(Array())
"""
    assert sorted(script.run(code)) == [
        "atexit entry id.args[0]",
        "box.field",
        "error → failing() → plain",
        "error → failing() → shared",
        "generator → paused() → data",
        "local.own",
        "main thread → running() → shared",
    ]
