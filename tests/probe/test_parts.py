"""Parts of holders: naming them, what `drop` and `clear` do to each kind, and the rows that offer it."""

import pytest
from harness import MIB, until

CPU = ("--device", "cpu")
MODEL = """
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512, bias=False) for _ in range(4))
        self.reset()
    def reset(self): self.last = None
    def forward(self, x):
        for layer in self.layers: x = layer(x)
        return x
model = Model()
"""
GUARDED = "class A:\n  def __init__(self): vars(self)['t'] = big()\n  def __setattr__(*_): 1 / 0\n  def __delattr__(*_): 1 / 0\nx = A()"

# Code, the action with its part, and what is true once that has freed 8 MiB.
FREED = [
    ("x = {'a': big(), 'b': big()}", "drop x['a']", "list(x) == ['b']"),
    ("x = {'a b': big(), 'b': 1}", 'drop var:x["a b"]', "list(x) == ['b']"),
    ("x = {(1, 'a'): big(), 2: big()}", "drop x[1, 'a']", "list(x) == [2]"),
    ("x = [1, big(2), big()]", "drop x[-1]", "len(x) == 2 and x[1].numel() == 2**19"),
    ("x = collections.deque([big(), 1, big()], 5)", "drop x[0]", "x[0] == 1 and x.maxlen == 5"),
    ("x = [{'t': big(4), 'n': 1}, {'n': 2}, {'t': big(4)}]", "drop x[*]['t']", "x == [{'n': 1}, {'n': 2}, {}]"),
    ("x = collections.OrderedDict(a=big(), b=1)", "drop x[a]", "list(x.items()) == [('b', 1)]"),
    ("class A: pass\nx = A(); x.t = big(); x.n = 1", "drop x.t", "vars(x) == {'n': 1}"),
    ("class A:\n  def __init__(self): self.t = big()\nx = A()", "drop x.t", "x.t is None"),
    ("class A:\n  __slots__ = ('t',)\nx = A(); x.t = big()", "drop x.t", "x.t is None"),
    ("x = types.SimpleNamespace(t=big())", "drop x.t", "x.t is None"),
    (GUARDED, "drop x.t", "x.t is None"),
    (MODEL + "model.last = big()", "drop model.last", "model.last is None and len(model(torch.ones(512))) == 512"),
    (MODEL + "model._cache = [model, big()]", "drop model._cache", "not hasattr(model, '_cache')"),
    (MODEL + "model.layers.insert(1, torch.nn.Embedding(2**11, 2**10))", "drop model.layers.1", "[*dict(model.layers.named_children())] == [*'0123'] and len(model(torch.ones(512)))"),
    (MODEL + "model.head = torch.nn.Embedding(2**11, 2**10)", "drop model._modules['head']", "len(model.state_dict()) == 4"),
    (MODEL + "model.layers.extend(Model().layers); model(torch.ones(512)).sum().backward()", "drop gradients of model", "[p.grad for p in model.parameters()] == [None] * 8"),
    (MODEL + "model.register_forward_hook(functools.partial(lambda *_: None, big())); (key,) = model._forward_hooks", "drop model._forward_hooks[*]", "len(model(torch.ones(512))) and not model._forward_hooks"),
    ("weakref.finalize(int, id, big())", "drop weakref.finalize._registry[*]", "weakref.finalize(int, id, 1).alive"),
    ("x = [1, big(4), big(4)]; same = x", "clear x", "x == [] and x is same"),
    ("x = {big(): 1}", "clear x", "x == {}"),
    ("x = types.SimpleNamespace(s={big(), 1})", "clear x.s", "x.s == set()"),
    ("x = collections.defaultdict(list); x[1].append(big(4)); x[2].append(big(4))", "clear x[*]", "x == {1: [], 2: []}"),
    ("x = torch.nn.ParameterList([big(4), big(4)])", "clear x", "len(x) == 0 and len(x.append(big())) == 1"),
    ("x = torch.nn.ParameterDict({'a': big()})", "clear x", "list(x.items()) == []"),
    ("x = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Embedding(2**11, 2**10))", "clear x", "x(3) == 3"),
    ("@functools.cache\ndef load(n): return big(4)\nload(1), load(2)", "clear load", "load.cache_info().currsize == 0"),
    ("p = big(4).requires_grad_(); x = torch.optim.Adam([p]); p.sum().backward(); x.step()", "clear x.state", "x.step() is None"),
    ("x = collections.namedtuple('Pair', 'a b')(1, [big()])", "clear x.b", "x == (1, [])"),
    ("x = {b'key': big(), 1: 2}", "drop x[b'key']", "x == {1: 2}"),
    ("x = torch.nn.Sequential(collections.OrderedDict(a=torch.nn.ReLU(), b=torch.nn.ReLU())); x.b.kept = big()", "drop x[-1].kept", "len(x) == 2"),
    ("class S:\n  seen = [big()]\nservice = S()", "clear service.seen", "S.seen == []"),
    ("class S:\n  seen = [big()]\nclass T(S): pass\nservice = T()", "clear service.seen", "S.seen == []"),
    ("class S:\n  def __init__(self): self._rows = [big()]\n  @property\n  def rows(self): return self._rows\nx = S()", "clear x.rows", "x.rows == []"),
    ("class S:\n  def __init__(self): vars(self).update(rows=[big(4)], _rows=[big()])\n  rows = property(lambda self: self._rows)\ny = S()", "clear y.rows", "y.rows == [] and vars(y)['rows']"),
    ("class K: pass\nkey = K(); x = weakref.WeakKeyDictionary({key: big()})", "clear x", "len(x) == 0 and key"),
    ("class K: pass\nkept = K(); kept.rows = [big()]; x = weakref.WeakValueDictionary(a=kept)", "clear x['a'].rows", "x['a'].rows == []"),
    ("sys.modules['lib'] = lib = types.ModuleType('lib'); lib.rows = [big()]; alias = lib", "clear alias.rows", "lib.rows == []"),
    ("x = types.SimpleNamespace(t=torch.ones(1, requires_grad=True).expand(2**21).exp().sum()); before = x.t.item(); found()", "drop x.t → autograd graph", "x.t.item() == before and x.t.grad_fn is None"),
]  # fmt: skip


@pytest.mark.parametrize(("code", "command", "keeps"), FREED, ids=[one[1] for one in FREED])
def test_a_part_goes_and_what_is_around_it_stays(forker, code, command, keeps):
    action, part = command.split(" ", 1)
    report, works = forker(f"{code}\nreport = vramscope.{action}({part!r}, device='cpu')", f"[report, bool({keeps})]")
    assert (report["predicted_bytes"] // MIB, report["freed_bytes"] // MIB, works) == (8, 8, True), report


REFUSED = [
    ("x = {'a': big()}", "drop x['b']", 'there is no "b" there'),
    ("x = {'a': big(), 'b': [1]}", "drop x['b']", "holds no memory"),
    ("class A:\n  @property\n  def rows(self): return [1 / 0]\nx = A(); x.t = big()", "clear x.rows", "is computed"),
    (
        "p = big().requires_grad_(); x = torch.optim.Adam([p]); p.sum().backward(); x.step()",
        "drop x.state",
        "A library created",
    ),
    ("x = [big()]", "drop task:ended", '"task:ended" was not found'),
    ("x = {'a': big()}", "drop x.pop('a')", "cannot be parsed"),
    ("x = [big()]", "drop x[print('ran')]", "was not found"),
    ("x = [big()]", "drop x" + "[0]" * 101, "100 steps"),
    ("x = (big(),)", "drop x[0]", "tuple"),
    ("x = [big()]", "clear x[0]", "Use `drop` for other objects"),
    ("class D(dict):\n  def __delitem__(*_): 1 / 0\nx = D(a=big())", "clear x", "not a list, dictionary"),
    ("x = {1: big()}; loop = iter(x)", "clear x", "A loop is iterating"),
    ("for name in 'ab': m = sys.modules[name] = types.ModuleType(name); m.x = [big()]", "clear x", "several objects"),
]


@pytest.mark.parametrize(("code", "command", "reason"), REFUSED, ids=[one[2] for one in REFUSED])
def test_a_part_that_cannot_go_is_refused_with_nothing_touched(forker, code, command, reason):
    action, part = command.split(" ", 1)
    attempt = f"before = list(found())\ntry: vramscope.{action}({part!r}, device='cpu')\nexcept vramscope.VramscopeError as error: why = str(error)"
    why, is_same = forker(f"{code}\n{attempt}", "[why, list(found()) == before]")
    assert (reason in why, is_same) == (True, True), why


def test_several_items_of_one_list_go_together(forker):
    code = (
        "rows = [big(1) * n for n in range(6)]; report = vramscope.drop('rows[0]', 'rows[2]', 'rows[-1]', device='cpu')"
    )
    assert forker(code, "[report['freed_bytes'], [row[0].item() for row in rows]]") == [3 * MIB, [1, 3, 4]]


def test_the_question_says_that_items_with_no_memory_stay(forker):
    report, left = forker("batch = [big(), 'cat']", "[vramscope.drop('batch[*]', device='cpu'), batch]")
    assert ("The other items stay" in report["losses"][0]["what"], left) == (True, ["cat"])


def test_the_question_says_whether_an_attribute_is_deleted_or_set_to_none(forker):
    plan = forker(
        MODEL + "model.last, model.extra = big(), big(4)",
        "vramscope.drop('model.last', 'model.extra', device='cpu', dry_run=True)",
    )
    assert [loss["what"] for loss in plan["losses"]] == [
        "model.last, which is set to None",
        "model.extra, which is deleted",
    ]


def all_rows(parts):
    return [row for part in parts for row in [part, *all_rows(part["parts"])]]


BUSY_MODEL = (
    MODEL
    + """
model(torch.ones(512)).sum().backward()
model._cache = types.SimpleNamespace(keys=[big(2) for _ in range(4)], values=(big(4),))
model.last = kept = big(2)
model.history = {f"step {n}": big(1) for n in range(10)}; model.history["again"] = model._cache.keys[0]
"""
)


def test_a_models_weights_and_gradients_are_set_apart_from_what_has_gathered(forker):
    holder = forker(BUSY_MODEL, "vramscope.holders('cpu')[0]")
    rows = {row["path"]: (row["size_bytes"] // MIB, row["retained_bytes"] // MIB) for row in holder["parts"]}
    assert rows == {
        "model._cache": (10, 10),
        "model.history": (12, 10),
        "weights of model": (4, 8),
        "gradients of model": (4, 4),
    }
    assert (holder["best_remedy"], holder["weight_bytes"]) == (None, 4 * MIB)


def test_every_remedy_that_a_row_offers_frees_what_it_says(forker):
    rows = all_rows(forker(BUSY_MODEL, "vramscope.holders('cpu')[0]")["parts"])
    remedies = {(one["action"], one["part"], one["size_bytes"]) for row in rows for one in row["remedies"]}
    assert len(remedies) >= 6
    for action, part, size in remedies:
        report = forker(BUSY_MODEL, f"vramscope.{action}({part!r}, device='cpu')")
        assert report["freed_bytes"] == report["predicted_bytes"] == size, part
    assert [row["remedies"] for row in rows if row["path"].endswith("values")] == [
        [{"action": "drop", "part": "model._cache.values", "size_bytes": 4 * MIB, "keeps_weights": True}]
    ]


def test_a_row_for_some_entries_never_takes_the_named_ones_beside_it(forker):
    code = "x = {n: big(1) for n in range(6)} | {name: [big()] for name in 'abc'}"
    rows = all_rows(forker(code, "vramscope.holders('cpu')[0]")["parts"])
    (folded,) = [row for row in rows if row["count"] == 6]
    assert (folded["path"], folded["size_bytes"], folded["remedies"], folded["id"]) == ("x[…]", 6 * MIB, [], None)
    assert all(remedy["size_bytes"] <= row["size_bytes"] for row in rows for remedy in row["remedies"])


def test_a_part_that_is_shared_says_with_what(forker):
    plan = forker(BUSY_MODEL, "vramscope.drop('model.last', device='cpu', dry_run=True)")
    assert (plan["predicted_bytes"], plan["notes"]) == (0, ["Some memory stays, because it is shared with: kept."])


@pytest.fixture
def kernel(lab):
    kernel = lab.kernel()
    kernel.run("import asyncio, numpy, types\ndef big(): return numpy.ones(2**20)")
    return kernel


def test_a_part_that_has_changed_since_the_question_is_left_alone(lab, kernel):
    server = lab.serve()
    kernel.run("x = types.SimpleNamespace(t=big(), rows=[big()])")
    plans = [
        server.act(kernel.pid, action, holders=[part], device="cpu", dry_run=True).json()
        for action, part in [("drop", "x.t"), ("clear", "x.rows")]
    ]
    kernel.run("x.t = big(); x.rows.append(new := big()); new = id(new)")
    dropped, cleared = (server.act(kernel.pid, plan["action"], plan=plan["id"]).json() for plan in plans)
    assert ("changed since the confirmation" in dropped["skipped"], cleared["freed_bytes"]) == (True, 8 * MIB)
    assert kernel.value("[len(x.t), [id(row) for row in x.rows] == [new]]") == [2**20, True]


def test_the_magic_takes_a_key_as_python_writes_it(kernel):
    kernel.run("x = {'a, b': big(), '7': big(), 7: big()}")
    assert "Freed 16 MiB" in kernel.show("""%vram drop x['a, b'],x["7"]""")["text/plain"]
    assert kernel.value("list(x)") == [7]
    kernel.run("n = 5; x = {'{n}': big(), '$n': big(), '5': big()}")
    kernel.show("%vram drop x['{n}'] x['$n']")
    assert kernel.value("list(x)") == ["5"]


def test_a_task_is_a_holder_though_a_variable_has_it_and_its_cleanup_runs(lab, kernel):
    kernel.run(
        "async def wait(held):\n  try: await asyncio.Event().wait()\n  finally: done.append(1)\ndone = []; task = asyncio.create_task(waiting := wait(big()), name='job')"
    )
    assert until(lambda: lab.holders(kernel.pid))[0]["path"] == "task job → wait() → held"
    assert lab.json("drop", kernel.pid, "task:job", *CPU, "--yes")["freed_bytes"] == 8 * MIB
    assert kernel.value("[task.cancelled(), done]") == [True, [1]]


def test_a_model_under_a_trainer_has_a_short_name_and_does_not_grow_by_being_shared(forker):
    code = (
        MODEL
        + """
class Trainer:
    def __init__(self, model): self.step, self.model = model.forward, model
first = found(); trainer = Trainer(model)
"""
    )
    (holder,) = forker(code, "found()").values()
    assert (holder["path"], holder["growth_bytes"]) == ("model + trainer", 0)
    assert holder["full_path"] == "model.layers + trainer.model.layers"


def test_a_name_has_at_most_100_characters(forker):
    (holder,) = forker("x = big()\nfor n in range(6): x = {f'{n}' * 80: x}", "found()").values()
    assert len(holder["path"]) <= 100 < 480 < len(holder["full_path"])


def test_rows_of_nothing_and_a_librarys_tiny_arrays_fold_into_one_line(lab, kernel):
    kernel.run("import matplotlib.pyplot; a = b = big()")
    lines = [line for line in lab.cli("holders", kernel.pid, *CPU).splitlines() if "B  " in line[:12]]
    assert len(lines) == 2 and "more with tiny arrays or only shared memory" in lines[1]
