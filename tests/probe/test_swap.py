"""`swap` with PyTorch's own allocator. With no GPU it runs on the stand-in runtime, which copies but runs no kernel."""

import json

import pytest
from harness import MIB, until
from harness.advice import commands_in, follow, follow_holders
from harness.lab import rows
from harness.skips import needs_cuda_build
from harness.swaps import EXPANDABLE, SETUP, both_allocators, skipped, swap, swapped

pytestmark = needs_cuda_build()


@both_allocators
def test_memory_leaves_the_gpu_as_predicted_and_comes_back_with_its_values(gpu, cuda, allocator):
    code = "kept, leak = take(40, 3), [take(60, at) for at in range(4)]; view = leak[1][-3:]"
    script = gpu.script(SETUP + code, **cuda, **allocator)
    before, places = gpu.nvml(script.pid), script.value("list(map(place, leak))")
    plan = gpu.json("swap", script.pid, "leak", "--dry-run")
    assert "slower" in plan["tips"][0]["text"] and gpu.nvml(script.pid) == before
    report = swap(gpu, script.pid, "leak")
    assert plan["predicted_bytes"] == report["freed_bytes"] == before - gpu.nvml(script.pid) == 240 * MIB
    assert (script.value("list(map(place, leak))") == places) == bool(allocator)
    assert script.value("marks(kept, *leak)") == [3, 0, 1, 2, 3]
    script.run("view.copy_(torch.tensor([1, 1, 9], dtype=torch.uint8))")
    ledger = gpu.ledger(script.pid)
    assert (rows(ledger)[:4], ledger["swapped_bytes"]) == ([40 * MIB, 0, 0, 0], 240 * MIB)
    holders = {one["name"]: (one["retained_bytes"], one["swapped_bytes"]) for one in gpu.holders(script.pid, 0)}
    assert (holders["kept"], holders["leak"]) == ((40 * MIB, 0), (0, 180 * MIB))
    assert "240 MiB more from GPU 0 is swapped" in gpu.cli("ps")
    assert "already in host RAM" in skipped(gpu, script.pid, "leak")

    report = swap(gpu, script.pid, "leak", "--back")
    assert (report["action"], report["restored_bytes"]) == ("swap_back", 240 * MIB)
    assert (gpu.nvml(script.pid), swapped(gpu, script.pid)) == (before, 0)
    assert script.value("[marks(leak[0], *leak[2:]), leak[1][-3:].tolist()]") == [[0, 2, 3], [1, 1, 9]]
    script.run("del leak, view, kept; torch.cuda.empty_cache()")
    assert script.value("torch.cuda.memory_reserved()") == 0 and gpu.nvml(script.pid) == before - 280 * MIB


@both_allocators
def test_host_ram_goes_back_with_the_tensor_and_no_new_tensor_lands_there(gpu, cuda, allocator):
    script = gpu.script(SETUP + "leak = [take(70, at) for at in range(4)]", **cuda, **allocator)
    swap(gpu, script.pid, "leak")
    empty = gpu.nvml(script.pid)
    script.run("del leak[1]; new = take(70, 9)")
    assert gpu.nvml(script.pid) >= empty + 70 * MIB
    until(lambda: swapped(gpu, script.pid) <= 210)
    assert script.value("marks(*leak, new)") == [0, 2, 3, 9]
    script.run("del leak, new")
    until(lambda: swapped(gpu, script.pid) == 0)
    script.run("torch.cuda.empty_cache(); new = take(280, 5)")
    assert (script.value("marks(new)"), gpu.nvml(script.pid)) == ([5], empty + 280 * MIB)
    assert script.value("torch.cuda.memory_allocated()") == 280 * MIB


@both_allocators
def test_neighbours_that_would_strand_the_memory_are_moved_together(gpu, cuda, allocator):
    code = "pairs = [(take(4, 1), take(4, at)) for at in range(40)]; leak, kept = map(list, zip(*pairs)); del pairs"
    script = gpu.script(SETUP + code, **cuda, **allocator)
    assert "kept: tensors stay on the GPU, at new addresses" in gpu.fails("swap", script.pid, "leak")
    report = swap(gpu, script.pid, "leak")
    assert report["steps"][-1]["step"] == "compact_neighbours"
    assert report["freed_bytes"] == report["predicted_bytes"] == 160 * MIB == swapped(gpu, script.pid) * MIB
    assert script.value("[marks(*leak), marks(*kept)]") == [[1] * 40, list(range(40))]


def test_many_small_tensors_share_host_ram(gpu, cuda):
    script = gpu.script(SETUP + "leak = {at: take(1 / 256, at % 200) for at in range(3072)}", **cuda)
    assert swap(gpu, script.pid, "leak")["freed_bytes"] == swapped(gpu, script.pid) * MIB == 12 * MIB
    assert script.value("marks(*leak.values()) == [at % 200 for at in range(3072)]")


HOLDERS = {
    "a part": ("box = {'a': take(40), 'b': take(40)}", "box['a']", "box['a']"),
    "a bare storage": (
        "bare = take(40).untyped_storage()",
        "bare",
        "torch.empty(0, dtype=torch.uint8, device='cuda').set_(bare)",
    ),
    "a gradient": (
        "w = torch.empty(10 * 2**20, device='cuda', requires_grad=True); w.grad = take(40).view(torch.float32)",
        "w.grad",
        "w.grad.view(torch.uint8)",
    ),
    "a function's cache": ("import functools; cached = functools.cache(take); cached(40)", "cached", "cached(40)"),
    "a saved tensor": (
        "class Keep(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(take(40)) or x + 1)\n"
        "loss = Keep.apply(torch.ones(1, requires_grad=True))",
        "loss",
        "loss.grad_fn.saved_tensors[0]",
    ),
}


def test_each_kind_of_holder_is_swapped_with_no_risk(gpu, cuda):
    script = gpu.script(SETUP, **cuda)
    for kind, (code, name, tensor) in HOLDERS.items():
        script.run(code)
        report = swap(gpu, script.pid, name)
        assert (report["freed_bytes"], len(report["losses"])) == (40 * MIB, 1), kind
        assert script.value(f"marks({tensor})") == [7], kind
    assert swap(gpu, script.pid, "--back")["restored_bytes"] == len(HOLDERS) * 40 * MIB


KNOWN_ADDRESSES = {
    "known = [x.data_ptr() + 64]": "saved the memory's address",
    "known = {'bindings': (x.data_ptr(),)}": "saved the memory's address",
    "known = ctypes.c_void_p(x.data_ptr())": "saved the memory's address",
    "known = (ctypes.c_void_p * 3)(0, 0, x.data_ptr())": "saved the memory's address",
    "class Call(ctypes.Structure): _fields_ = [('n', ctypes.c_int), ('p', ctypes.c_void_p)]\n"
    "known = Call(1, x.data_ptr())": "saved the memory's address",
    "import numpy; known = [numpy.uint64(x.data_ptr())]": "saved the memory's address",
    "known = torch.utils.dlpack.to_dlpack(x)": "saved the memory's address",
    "known = torch.from_dlpack(torch.utils.dlpack.to_dlpack(x))": "DLPack",
    "known = sys.modules['onnxruntime'] = type(sys)('onnxruntime')": "ONNX Runtime",
}


def test_a_tensor_whose_address_is_known_never_gets_another(gpu, cuda):
    script = gpu.script(SETUP + "x = take(100); seen = vramscope.holders()", **cuda)
    address = script.value("place(x)")
    for code, reason in KNOWN_ADDRESSES.items():
        script.run(code)
        assert reason in skipped(gpu, script.pid, "x"), code
        assert gpu.fails("offload", script.pid, "x", "--yes")
        assert not [one for one in gpu.holders(script.pid, 0) if one["best_remedy"] or one["remedies"]], code
        assert script.value("[place(x), marks(x)]") == [address, [7]]
    script.run("del known, sys.modules['onnxruntime']")
    assert swap(gpu, script.pid, "x")["freed_bytes"] == 100 * MIB
    script.run("known = x.data_ptr()")
    assert "saved the memory's address" in skipped(gpu, script.pid, "x", "--back")


WAITING_CALL = """
import queue
x, y, jobs, got = take(60), take(60), queue.Queue(), []
def address_of(tensor): return tensor.data_ptr()
def spin():
    while jobs.empty(): pass
def use(address, _): got.append(address == x.data_ptr())
(thread := threading.Thread(target=lambda: use(address_of(x), WAIT))).start()
"""


@pytest.mark.parametrize("wait", ["jobs.get()", "spin()"])
def test_an_address_among_the_arguments_of_an_unfinished_call_stays_valid(gpu, cuda, wait):
    script = gpu.script(SETUP + WAITING_CALL.replace("WAIT", wait), **cuda)
    assert commands_in(gpu.cli("holders", script.pid))[0] == ["swap", str(script.pid), "y"]
    assert "saved the memory's address" in skipped(gpu, script.pid, "x")
    script.run("jobs.put(1); thread.join()")
    assert script.value("got") == [True]
    assert swap(gpu, script.pid, "x")["freed_bytes"] == 60 * MIB


def test_a_known_address_is_no_obstacle_where_it_stays(gpu, cuda):
    script = gpu.script(SETUP + "x = take(100); known = x.data_ptr()", **cuda, **EXPANDABLE)
    assert follow_holders(gpu, script.pid, 0)[1] == ["swap"]
    assert (swapped(gpu, script.pid), script.value("[x.data_ptr() == known, marks(x)]")) == (100, [True, [7]])


def test_a_tensor_that_native_code_has_is_not_recommended_and_its_risk_must_be_agreed_to(gpu, cuda):
    script = gpu.script(SETUP + "x, y = take(100), take(60)", **cuda)
    server = gpu.serve(**cuda)
    plan = server.act(script.pid, "swap", holders=["x"], dry_run=True).json()
    script.run("native = torch._C.Graph(); native.insertConstant(x)")
    report = server.act(script.pid, "swap", plan=plan["id"]).json()
    assert "since the confirmation" in report["skipped"]
    assert commands_in(gpu.cli("holders", script.pid))[0] == ["swap", str(script.pid), "y"]
    assert "may crash" in gpu.fails("swap", script.pid, "x")
    assert swap(gpu, script.pid, "x")["freed_bytes"] == 100 * MIB


TRAINING = """
model = torch.nn.Module(); model.weight = torch.nn.Parameter(take(200).view(torch.float32))
optimizer = torch.optim.SGD(model.parameters(), 0.1); optimizer.state[model.weight]["momentum"] = take(100)
model.outputs = [take(20), take(20)]
"""


def test_a_part_beside_a_model_is_recommended_though_a_variable_shares_one_of_its_entries(gpu, cuda):
    code = """
class Agent: pass
agent = Agent()
agent.net, agent.replay = torch.nn.Module(), [(take(20), take(1)) for _ in range(12)]
agent.net.weight = torch.nn.Parameter(torch.empty(4000, device="cuda"))
frames, target = agent.replay[7]
"""
    script = gpu.script(SETUP + code, **cuda)
    recommended = gpu.json("holders", script.pid)["recommended"]
    assert (recommended["action"], recommended["part"]) == ("swap", "agent.replay")
    assert swap(gpu, script.pid, "agent.replay")["freed_bytes"] >= 240 * MIB
    assert script.value("marks(frames, target, *agent.replay[0])") == [7] * 4


def test_the_weights_and_state_of_a_model_at_work_are_not_recommended(gpu, cuda):
    script = gpu.script(SETUP + TRAINING, **cuda)
    assert follow_holders(gpu, script.pid, 0)[1] == ["swap"]
    assert swapped(gpu, script.pid) == 40
    assert gpu.json("holders", script.pid)["recommended"] is None


WORK = {
    "a loop with no call": "while not stop: count += 1",
    "sleep": "while not stop: time.sleep(0.3)",
    "a lock": "with lock: pass",
    "copies": "while not stop: assert marks(*leak) == [1, 2]",
    "new threads": "while not stop: (t := threading.Thread(target=marks, args=leak)).start(); t.join()",
    "asyncio": "import asyncio\n  async def main():\n    while not stop: await asyncio.sleep(0.001); marks(*leak)\n  asyncio.run(main())",
}


@both_allocators
def test_threads_of_every_kind_stand_still_and_go_on(gpu, cuda, allocator):
    script = gpu.script(
        SETUP + "leak, stop, lock, ended = [take(60, 1), take(60, 2)], False, threading.Lock(), []", **cuda, **allocator
    )
    script.run("lock.acquire()")
    for name, code in WORK.items():
        script.run(
            f"def work():\n  count = 0\n  {code}\n  ended.append({name!r})\nthreading.Thread(target=work).start()"
        )
    for _ in range(3):
        assert swap(gpu, script.pid, "leak")["freed_bytes"] == 120 * MIB
        assert script.value("vramscope.swap('leak', back=True)")["restored_bytes"] == 120 * MIB
    script.run("stop = True; lock.release()")
    until(lambda: sorted(script.value("ended")) == sorted(WORK))
    assert script.value("[sys.gettrace(), marks(*leak)]") == [None, [1, 2]]


ENDLESS_BACKWARD = """
x, is_done = torch.ones(1, requires_grad=True), threading.Event()
x.register_hook(lambda _: [open("started", "w").close(), is_done.wait()] and None)
(thread := threading.Thread(target=x.sum().backward)).start()
"""


def test_it_is_refused_if_no_moment_comes_or_the_threads_cannot_be_stopped(gpu, cuda):
    script = gpu.script(SETUP + "leak = take(60)" + ENDLESS_BACKWARD, **cuda)
    until((gpu.folder / "started").exists)
    assert "No moment came" in skipped(gpu, script.pid, "leak")
    script.run("is_done.set(); thread.join(); tracer = lambda *_: None; sys.settrace(tracer)")
    assert "debugger" in skipped(gpu, script.pid, "leak")
    assert script.value("[sys.gettrace() is tracer, sys.settrace(None), marks(leak)]") == [True, None, [7]]
    assert swap(gpu, script.pid, "leak")["freed_bytes"] == 60 * MIB


def test_a_running_cell_is_not_waited_for_and_the_magic_swaps_back(gpu, cuda):
    kernel = gpu.kernel(**cuda)
    kernel.run(SETUP + "leak = [take(60)]\n%load_ext vramscope")
    assert "`%vram swap leak`" in kernel.show("%vram")["text/plain"]
    with kernel.busy(during="marks(*leak)"):
        assert swap(gpu, kernel.pid, "leak")["freed_bytes"] == 60 * MIB
    assert "60 MiB swapped" in kernel.show("%vram")["text/plain"]
    assert "Returned 60 MiB to the GPU" in kernel.show("%vram swap leak --back")["text/plain"]
    assert "an option of `swap`" in kernel.show("%vram reclaim --back")["stderr"]


def test_the_api_history_and_metrics_have_it(gpu, cuda):
    script, server = gpu.script(SETUP + "leak = take(60)", **cuda), gpu.serve(**cuda)
    assert server.act(script.pid, "swap", holders=["leak"]).json()["freed_bytes"] == 60 * MIB
    process = server.process_of(script.pid, lambda it: it["memory"][0].get("swapped_bytes") == 60 * MIB)
    metrics = server.http.get(f"{server.url}/metrics").text
    assert f" {60 * MIB}" in next(line for line in metrics.splitlines() if line.startswith("vramscope_swapped_bytes"))
    until(lambda: f'"swapped_bytes": {60 * MIB}' in json.dumps(server.get("history", process=process["id"])))
    assert server.act(script.pid, "swap", holders=["leak"], back=True).json()["restored_bytes"] == 60 * MIB
    assert [one["action"] for one in server.get("actions")["actions"]] == ["swap_back", "swap"]
    assert "does not apply to `cpu`" in skipped(gpu, script.pid, "leak", "--device", "cpu")


def test_a_forked_child_frees_nothing_of_its_parents(gpu, cuda):
    script = gpu.script(SETUP + "leak = take(60)", **cuda)
    swap(gpu, script.pid, "leak")
    script.run("if not (child := os.fork()): del leak; os._exit(0)")
    assert script.value("[os.waitpid(child, 0)[1], marks(leak)]") == [0, [7]]


@both_allocators
def test_a_process_is_parked_only_once_its_memory_is_back(gpu, cuda, allocator):
    script = gpu.script(SETUP + "leak, kept = take(100, 1), take(60, 2)", **cuda, **allocator)
    swap(gpu, script.pid, "leak")
    assert follow(gpu, gpu.fails("park", script.pid, "--yes"))[1] == ["swap"]
    gpu.cli("park", script.pid, "--yes")
    gpu.cli("wake", script.pid)
    assert swap(gpu, script.pid, "kept")["freed_bytes"] == 60 * MIB
    assert script.value("marks(leak, kept)") == [1, 2]


def test_native_code_that_has_only_a_tensors_container_is_no_risk(gpu, cuda):
    code = "cache = {'a': take(60)}; ctypes.pythonapi.Py_IncRef(ctypes.py_object(cache))"
    script = gpu.script(SETUP + code, **cuda)
    assert (follow_holders(gpu, script.pid, 0)[1], swapped(gpu, script.pid)) == (["swap"], 60)
    script.run("ctypes.pythonapi.Py_IncRef(ctypes.py_object(take(40)))")
    (native,) = [one for one in gpu.holders(script.pid, 0) if one["retained_bytes"]]
    assert (native["best_remedy"], swap(gpu, script.pid, native["id"])["losses"][1]["size_bytes"]) == (None, 40 * MIB)


def test_it_is_refused_at_once_inside_a_backward_pass(gpu, cuda):
    code = """
x, weight, errors = take(60), torch.ones(1, requires_grad=True), []
def hook(_):
    try: vramscope.swap("x")
    except vramscope.VramscopeError as error: errors.append(str(error))
weight.register_hook(hook); weight.sum().backward()
"""
    script = gpu.script(SETUP + code, **cuda)
    assert "before or after `backward()`" in script.value("errors[0]")
    assert swap(gpu, script.pid, "x")["freed_bytes"] == 60 * MIB
