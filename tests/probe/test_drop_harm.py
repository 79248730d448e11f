"""A drop takes what its question showed and no more, and the code that used it goes on working."""

import pytest
from harness import MIB, until

CPU = ("--device", "cpu")
SETUP = "import numpy\ndef big(mib=8): return numpy.full(mib * 2**17, numpy.random.rand())\n"
LIBRARY = """
lib = sys.modules["lib"] = types.ModuleType("lib"); lib.__file__ = {file!r}; lib.big = big
exec("import collections, functools, weakref\\n" + {source!r}, vars(lib))
{use}
"""
INSTALLED, OWN = "/env/lib/python3.12/site-packages/lib.py", "/work/lib.py"

# A module, the call that leaves 8 MiB in it, the container that has that, and what is true once it is cleared.
TABLES = {
    "dict": ("T = {}\ndef put(k): T[k] = big()", "lib.put(1)", "lib.T", "lib.T == {} and not lib.put(2)"),
    "list": ("T = []\ndef put(): T.append(big())", "lib.put()", "lib.T", "lib.T == [] and not lib.put()"),
    "set": ("T = set()\ndef put(): T.add(big())", "lib.put()", "lib.T", "lib.T == set()"),
    "deque": ("T = collections.deque([1], 9)\ndef put(): T.append(big())", "lib.put()", "lib.T", "list(lib.T) == []"),
    "ordered": ("T = collections.OrderedDict()\ndef put(): T[1] = big()", "lib.put()", "lib.T", "list(lib.T.items()) == []"),
    "field": ("T = {'all': [], 'n': 0}\ndef put(): T['all'].append(big())", "lib.put()", "lib.T['all']", "lib.T == {'all': [], 'n': 0}"),
    "class": ("class A:\n  T = {}\n  def put(self): self.T[1] = big()", "lib.A().put()", "lib.A.T", "lib.A.T == {}"),
    "weak keys": ("T = weakref.WeakKeyDictionary()\ndef put(k): T[k] = big()", "lib.put(int)", "lib.T", "len(lib.T) == 0"),
    "closure": ("def make():\n  t = {}\n  def put(k): t[k] = big()\n  return put\nput = make()", "lib.put(1)", "lib.put → put() → t", "not lib.put(1)"),
    "default": ("def put(k, t={}): t[k] = big()", "lib.put(1)", "lib.put.__defaults__[0]", "lib.put.__defaults__ == ({},)"),
    "alias": ("T = U = {}\ndef put(): T[1] = U[2] = big()", "lib.put()", "lib.U", "lib.T is lib.U and lib.T == {}"),
}  # fmt: skip
# These have a call of their own that frees the memory.
OWN_CALLS = {
    "static cache": ("class A:\n  @staticmethod\n  @functools.cache\n  def get(): return big()", "lib.A.get()", "len(lib.A.get())"),
    "error": ("E = None\ndef f():\n  global E\n  t = big()\n  try: 1 / 0\n  except Exception as e: E = e\ndef why(): return str(E)", "lib.f()", "'zero' in lib.why()"),
}  # fmt: skip
KEPT = {
    "tensor": "T = big()\ndef size(): return len(T)",
    "constant table": "T = {1: big()}\ndef size(k=1): return len(T[k])",
    "field": "T = {}\ndef load(): T['model'] = big()\nload()\ndef size(): return len(T['model'])",
    "slot": "T = [None]\ndef load(): T[0] = big()\nload()\ndef size(): return len(T[0])",
    "object": "class A: pass\nT = A(); T.parts = [big()]\ndef size(): return len(T.parts[0])",
    "function": "def size(t=big()): return len(t)",
    "method": "class A:\n  def __len__(self, t=big()): return len(t)\ndef size(): return len(A())",
}


@pytest.fixture
def kernel(lab):
    kernel = lab.kernel()
    kernel.run(SETUP)
    return kernel


def remedies(row):
    return row["remedies"] + [one for part in [*row["parts"], row.get("main_part")] if part for one in remedies(part)]


@pytest.mark.parametrize("file", [INSTALLED, OWN], ids=["installed", "own"])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_that_code_uses_is_never_dropped_and_a_typed_clear_empties_it(forker, name, file):
    source, use, table, keeps = TABLES[name]
    code = (
        LIBRARY.format(file=file, source=source, use=use)
        + f"""
(holder,) = found().values(); names = set(vars(lib))
try: vramscope.drop(holder['id'], device='cpu')
except vramscope.VramscopeError as error: why, left = str(error), len(found())
report = vramscope.clear({table!r}, device='cpu')
"""
    )
    holder, why, left, report, works = forker(
        code, f"[holder, why, left, report, bool({keeps}) and names == set(vars(lib))]"
    )
    assert ("cannot be dropped" in why, left, holder["droppable"], holder["best_remedy"]) == (True, 1, False, None)
    assert bool(remedies(holder)) == (file == OWN)
    assert (report["freed_bytes"], report["predicted_bytes"], works) == (8 * MIB, 8 * MIB, True)


@pytest.mark.parametrize("name", OWN_CALLS)
def test_a_librarys_cache_or_error_is_dropped_by_its_own_call(forker, name):
    source, use, keeps = OWN_CALLS[name]
    code = LIBRARY.format(file=INSTALLED, source=source, use=use)
    code += "(holder,) = found().values(); names = set(vars(lib)); report = vramscope.drop(holder['id'], device='cpu')"
    report, left, works = forker(code, f"[report, found(), bool({keeps}) and names == set(vars(lib))]")
    assert (report["freed_bytes"], report["predicted_bytes"], left, works) == (8 * MIB, 8 * MIB, {}, True)


def test_one_named_entry_of_a_librarys_table_can_be_dropped_and_no_more(forker):
    code = (
        LIBRARY.format(file=INSTALLED, source="T = {'a': big(), 'b': big()}", use="")
        + """
try: vramscope.drop("lib.T[*]", device="cpu")
except vramscope.VramscopeError as error: why = str(error)
vramscope.drop("lib.T['a']", device="cpu")
"""
    )
    why, left = forker(code, "[why, list(lib.T)]")
    assert ("Give a single entry" in why, left) == (True, ["b"])


@pytest.mark.parametrize("file", [INSTALLED, OWN], ids=["installed", "own"])
@pytest.mark.parametrize("name", KEPT)
def test_what_code_depends_on_is_neither_offered_nor_dropped(forker, name, file):
    code = LIBRARY.format(file=file, source=KEPT[name], use="(holder,) = found().values()")
    code += (
        "try: vramscope.drop(holder['id'], device='cpu')\nexcept vramscope.VramscopeError as error: why = str(error)"
    )
    holder, why, size = forker(code, "[holder, why, lib.size()]")
    assert (holder["droppable"], holder["prevention"], "cannot be dropped" in why, size) == (False, None, True, 2**21)


def test_a_figure_is_closed_and_pyplot_goes_on(lab, kernel):
    kernel.run("import matplotlib; matplotlib.use('agg'); import matplotlib.pyplot as plt")
    kernel.run("plt.figure('picture'); plt.imshow(big().reshape(1024, -1)); plt.figure('empty');")
    (largest, *_) = lab.holders(kernel.pid)
    assert "Gcf.figs" in largest["path"]
    assert "plt.close()" in lab.cli("holders", kernel.pid, *CPU, "--all")
    assert lab.json("drop", kernel.pid, largest["id"], *CPU, "--yes")["freed_bytes"] >= 8 * MIB
    kernel.run("assert 'picture' not in plt.get_figlabels(); plt.figure(); plt.plot([1]); plt.savefig('new.png')")


SERVER = """
import http.server, threading, urllib.request, vramscope
RESULTS = {"version": 1}
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        RESULTS[self.path] = big(); self.send_response(200 * RESULTS["version"]); self.end_headers()
server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
def get(path): return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{server.server_port}/{path}").status
"""


def test_a_servers_table_outlasts_drop_and_reset(lab):
    script = lab.script(SETUP + SERVER + "get(1), get(2)")
    with pytest.raises(AssertionError, match="may still use that name"):
        script.value("vramscope.drop('RESULTS', device='cpu')")
    report = script.value("vramscope.reset('cpu')")
    assert (report["losses"], "Left alone: RESULTS" in report["notes"][0]) == ([], True)
    assert script.value("[get(3), list(RESULTS)]") == [200, ["version", "/1", "/2", "/3"]]


def test_in_an_idle_kernel_a_variable_goes_as_by_del_and_its_container_is_not_edited(lab, kernel):
    kernel.run("table = {1: big(), 'n': 0}\ndef put(key): table[key] = big()\nother = [table]")
    lab.cli("drop", kernel.pid, "table", *CPU, "--yes")
    assert kernel.value("['table' in globals(), list(other[0])]") == [False, [1, "n"]]


def test_a_table_is_not_emptied_under_a_loop(lab, kernel):
    kernel.run("table = {1: big(), 2: big()}; loop = iter(table); next(loop)")
    assert "A loop is iterating" in lab.fails("clear", kernel.pid, "table", *CPU, "--yes")
    assert kernel.value("next(loop)") == 2


def test_the_question_names_the_layers_and_parameters_that_would_go_though_an_optimizer_has_them(lab, kernel):
    kernel.run("""import torch
model = torch.nn.Sequential(*[torch.nn.Linear(512, 512) for _ in range(3)]); optimizer = torch.optim.SGD(model.parameters(), 1)""")
    assert "3 layers" in (text := lab.cli("clear", kernel.pid, "model", *CPU, "--dry-run"))
    assert ("6 parameters" in text, "weights stay" in text) == (True, False)


def test_a_dry_run_changes_nothing_that_an_array_can_notice(lab, kernel):
    kernel.run("data = big()")
    for action in (["reset"], ["drop", "data"], ["reclaim"]):
        lab.cli(action[0], kernel.pid, *action[1:], *CPU, "--dry-run")
        kernel.run("data.resize(len(data) + 1)")


def test_a_joint_row_says_all_that_goes_and_the_magic_asks(lab, kernel):
    kernel.run("model = [big(40), big()]; head = model[1]")
    (joint,) = [holder for holder in lab.holders(kernel.pid) if holder["kind"] == "joint" and not holder["in_library"]]
    assert [(loss["what"], loss["size_bytes"] // MIB) for loss in joint["drop_losses"]] == [("model", 48), ("head", 8)]
    for shown in (lab.cli("holders", kernel.pid, *CPU, "--all"), kernel.show("%vram --all")["text/plain"]):
        assert "A drop would lose model (48 MiB), head (8 MiB)." in shown
    assert "48 MiB  model" in kernel.show(f"%vram drop {joint['id']}", answer="n")["text/plain"]
    assert "--yes" in kernel.show(f"%vram drop {joint['id']}")["stderr"]
    assert kernel.value("len(model)") == 2
    assert "Freed 48 MiB" in kernel.show(f"%vram drop {joint['id']} --yes")["text/plain"]


@pytest.mark.parametrize(
    "change",
    ["model = [big(40)]", "del model; model = [big(40)]", "model.clear(); model.append(big(40))", "model = [big(80)]"],
)
def test_a_model_that_is_new_since_the_question_is_spared(lab, kernel, change):
    server = lab.serve()
    kernel.run("model = [big(40)]")
    with kernel.busy(after=change):
        action = server.act(kernel.pid, "drop", holders=["model"], device="cpu").json()
    report = until(lambda: (latest := server.get(f"actions/{action['id']}"))["state"] == "done" and latest)
    assert (report["predicted_bytes"], report["freed_bytes"], report["losses"]) == (40 * MIB, 0, [])
    assert ("changed since the confirmation" in report["skipped"], "model" in report["notes"][0]) == (True, True)
    assert kernel.value("len(model)") == 1


def test_a_table_loses_only_the_entries_that_the_question_showed(lab, kernel):
    server = lab.serve()
    kernel.run("table = {}\ndef put(key): table[key] = big()\nput(1); put(2)")
    plan = server.act(kernel.pid, "clear", holders=["table"], device="cpu", dry_run=True).json()
    kernel.run("put(2); put(3)")
    report = server.act(kernel.pid, "clear", plan=plan["id"]).json()
    assert (report["predicted_bytes"], report["freed_bytes"], kernel.value("list(table)")) == (
        16 * MIB,
        8 * MIB,
        [2, 3],
    )
    assert "new since the confirmation" in report["notes"][0]


def test_a_model_that_trained_on_is_still_the_one_that_was_shown(lab, kernel):
    server = lab.serve()
    kernel.run("import torch; model = torch.nn.Linear(2048, 1024, bias=False)")
    plan = server.act(kernel.pid, "drop", holders=["model"], device="cpu", dry_run=True).json()
    kernel.run("model(torch.ones(2048)).sum().backward()")
    kernel.run("if hasattr(torch.utils, 'swap_tensors'): torch.utils.swap_tensors(torch.ones(1), torch.ones(1))")
    assert server.act(kernel.pid, "drop", plan=plan["id"]).json()["freed_bytes"] == 16 * MIB


def test_a_storage_that_dies_after_the_question_leaves_nothing_dangling(lab, kernel):
    server = lab.serve()
    kernel.run("import torch; kept = [torch.ones(2**21).untyped_storage() for _ in range(50)]")
    plan = server.act(kernel.pid, "drop", holders=["kept"], device="cpu", dry_run=True).json()
    kernel.run("del kept[1:]; filler = [bytes([255]) * size for size in range(8, 200) for _ in range(99)]")
    assert server.act(kernel.pid, "drop", plan=plan["id"]).json()["freed_bytes"] == 8 * MIB
    assert kernel.value("len(filler)") == 192 * 99


def test_a_cycle_through_a_graph_is_broken_only_when_nothing_else_has_it(forker):
    code = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): ctx.out = x * big(); return ctx.out
    @staticmethod
    def backward(ctx, given): return given.sum()[None]
weight = torch.ones(1, requires_grad=True)
Square.apply(weight); wanted = Square.apply(weight).sum()
report = vramscope.reclaim("cpu"); wanted.backward()
"""
    assert forker(code, "[report['predicted_bytes'], report['freed_bytes'], weight.grad.item()]") == [8 * MIB] * 2 + [
        2**21
    ]


def test_a_library_that_pip_put_in_any_folder_is_not_taken_for_the_users_code(lab):
    (lab.folder / "target/pond-1.0.dist-info").mkdir(parents=True)
    (lab.folder / "target/pond.py").write_text("import numpy; TABLE = numpy.ones(2**20)")
    script = lab.script("import pond", PYTHONPATH=str(lab.folder / "target"))
    (holder,) = [holder for holder in lab.holders(script.pid) if holder["id"] == "global:pond.TABLE"]
    assert (holder["droppable"], holder["prevention"]) == (False, None)
