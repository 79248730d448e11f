"""Real programs survive a full GPU with the same results. Every test fills the GPU."""

import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest
from harness import MIB, free_port, until
from harness.jupyter import Jupyter
from harness.rescues import QUICK, finish, held_call, idle_notes, wait_for_notes
from harness.shortages import DETERMINISTIC, SPILL, TIMED, TORCH, WAYS, Ballast, Shortages, chosen_ways
from harness.skips import fills_the_gpu
from harness.users import needs_root, shared_lab
from jupyter_client import BlockingKernelClient

pytestmark = fills_the_gpu


@pytest.mark.timeout(900)
def test_each_way_to_run_out_is_survived_with_the_same_result(gpu):
    names = [name for name in chosen_ways() if not WAYS[name].is_race]
    shortages, faults = Shortages(gpu, names, ["room", "rescued"]), []
    for name in names:
        room, rescued = shortages.run(name).values()
        print(name, room.seconds, room.details, rescued)
        if not (room.seconds and rescued.seconds and rescued.result == room.result and "Rescued" in rescued.errors):
            faults.append(name)
    assert faults == []


def test_a_notebook_takes_another_notebooks_cache_under_a_real_jupyter_server(gpu):
    jupyter, ballast = Jupyter(gpu, app="jupyter_server", **QUICK), Ballast(gpu)

    def start(name):
        kernel = jupyter.http.post("api/sessions", json={"path": name, "type": "notebook"}).json()["kernel"]["id"]
        client = BlockingKernelClient(connection_file=str(jupyter.home / f"JUPYTER_RUNTIME_DIR/kernel-{kernel}.json"))
        client.load_connection_file()
        client.start_channels(hb=False)
        gpu.cleanups.callback(client.stop_channels)
        client.wait_for_ready(120)

        def show(code):
            texts = []
            hook = lambda message: texts.append(message["content"].get("text", ""))  # noqa: E731
            reply = client.execute_interactive(code, output_hook=hook, timeout=120)["content"]
            assert reply["status"] == "ok", reply
            return "".join(texts)

        show("%load_ext vramscope\n" + TORCH)
        return show, jupyter.process_of(kernel)["pid"]

    (explore, idle), (train, _) = start("explore.ipynb"), start("train.ipynb")
    explore("kept = torch.arange(9, device='cuda'); large(20);")
    ballast.leave(1024)
    # The note from before that cell can stay for a second, and it has a small cache too.
    until(lambda: sum(idle_notes(gpu).get(idle, {}).get("cached_bytes", {}).values()) >= 20 * 2**30)
    wait_for_notes(gpu, SimpleNamespace(pid=idle))
    shown = train("print(large(8))")
    assert str(21 * 2**30) in shown and f"(PID {idle}) freed 20.0 GiB" in shown
    shown = explore("print(kept.sum().item())")
    assert "by a rescue of" in shown and "36" in shown


ATTEMPT = """
try: _result = large()
except torch.OutOfMemoryError: time.sleep(2.1)
"""


@pytest.fixture
def host():
    with shared_lab() as lab:
        yield lab


@needs_root
def test_only_roots_server_parks_one_users_job_for_anothers_and_it_wakes_with_its_data(host):
    kept = "import torch; kept = torch.rand(2**30, device='cuda')"
    idle = host.script(TIMED + kept, stderr=subprocess.PIPE, **host.ada)
    job = host.script(TIMED + TORCH, stderr=subprocess.PIPE, VRAMSCOPE_RESCUE="park", **QUICK, **host.bob)
    data, size = idle.value("digest(kept[::4096])"), host.nvml(idle.pid)
    Ballast(host).leave(1024)
    until(lambda: time.time() - (host.listed(idle.pid)["idle_since"] or time.time()) > 2)
    assert (job.run(ATTEMPT), host.nvml(idle.pid)) == (None, size)

    host.serve("--rescue", "park", "--idle", "1s")
    assert (until(lambda: job.run(ATTEMPT)), host.nvml(idle.pid)) == (21 * 2**29, 0)
    assert f"requested by root, by a rescue of puppet.py (PID {job.pid})" in idle.process.stderr.readline()
    assert f"`park` on puppet.py (PID {idle.pid})" in finish(job)
    assert idle.value("digest(kept[::4096])") == data


RANK = """
import os, torch, torch.distributed as dist
dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
def train(long):
    torch.manual_seed(0)
    layers = [layer for _ in range(6) for layer in (torch.nn.Linear(1024, 1024), torch.nn.GELU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).cuda())
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(40):
        rows = long if (step, dist.get_rank()) == (5, 0) else 2048
        model(torch.rand(rows, 1024, device="cuda")).square().mean().backward()
        optimizer.step(); optimizer.zero_grad(); torch.cuda.synchronize(); time.sleep(0.02)
    return digest(*model.parameters())
"""


def test_a_rank_of_a_two_rank_job_spills(gpu):
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", **SPILL, **DETERMINISTIC}
    ranks = [gpu.script(TIMED, RANK=str(rank), NCCL_HOSTID=f"host{rank}", **job) for rank in range(2)]

    def on_both(code):
        for rank in ranks:
            rank.send(code)
        return [rank.receive() for rank in ranks]

    on_both(RANK)
    with_room = on_both("_result = train(2**16); torch.cuda.empty_cache(); train(2048)")
    Ballast(gpu).leave(1500)
    assert on_both("_result = train(2**16)") == with_room
    status = gpu.json("rescue", ranks[0].pid)
    assert (status["count"] > 0, status["spilled_bytes"]) == (True, 0)


SERVER = """
import http.server, threading, torch
weights = torch.arange(3 * 2**27, device="cuda")
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = str((weights[int(self.path[1:]) :: 2**20] * 3).sum().item()).encode()
        self.send_response(200); self.end_headers(); self.wfile.write(body)
    def log_message(self, *_): pass
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
"""


def test_two_servers_that_each_need_most_of_the_gpu_take_turns(gpu):
    servers, ports, waits = [gpu.script("import torch", VRAMSCOPE_PARK_AFTER="1s") for _ in range(2)], [], []
    Ballast(gpu).leave(5500)
    for server in servers:
        ports.append(server.run(SERVER + "_result = server.server_port"))
        until(lambda pid=server.pid: gpu.nvml(pid) == 0)
    for number in range(200):
        started = time.perf_counter()
        answer = httpx.get(f"http://127.0.0.1:{ports[number // 25 % 2]}/{number}", timeout=60, trust_env=False)
        waits.append(time.perf_counter() - started)
        assert int(answer.text) == 3 * sum(range(number, 3 * 2**27, 2**20))
    print("each turn's first request took", [round(wait, 1) for wait in waits[::25]])


def test_a_restore_that_loses_the_race_for_memory_waits(gpu):
    """The driver is asked directly, as if the memory had gone just after `wake` checked it."""
    script = gpu.script("import torch; kept = torch.arange(2**28, device='cuda')", stderr=subprocess.PIPE)
    ballast, waker = Ballast(gpu), gpu.script("import ctypes, raw_cuda as cuda; cuda.call('cuInit', 0)", probe=False)
    gpu.cli("park", script.pid, "--yes")
    ballast.leave(1500)
    waker.send(
        f"for step in ('Restore', 'Unlock'): cuda.call('cuCheckpointProcess' + step, {script.pid}, (ctypes.c_uint * 16)())"
    )
    assert held_call(gpu, script)["reason"] == "restore"
    assert "for as long as it takes" in script.process.stderr.readline()
    ballast.clear()
    waker.receive()
    assert script.value("kept[-1].item()") == 2**28 - 1


def test_a_parked_job_is_not_woken_by_the_drivers_threads_or_its_own_idle_ones(gpu):
    code = """
import cupy, threading, time, torch
model = torch.nn.Linear(64, 64).cuda(); model(torch.ones(8, 64, device="cuda")).sum().backward()
cupy.cuda.Stream.null.launch_host_func(lambda _: None, None); cupy.cuda.Device().synchronize()
threading.Thread(target=lambda: [model.weight.sum().item(), threading.Event().wait()], daemon=True).start()
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, pin_memory=True)); next(batches)
"""
    script = gpu.script(code)
    wait_for_notes(gpu, script)
    gpu.cli("park", script.pid, "--yes")
    script.run("for _ in range(40): time.sleep(0.05)")
    assert (gpu.nvml(script.pid), gpu.json("rescue", script.pid)["held"]) == (0, None)
    assert script.value("model.bias.grad.sum().item()") == 512


SOAK = """
import torch, vramscope
state = torch.arange(2**16, device="cuda")
def step(seed, mib):
    scratch = torch.full([mib * 2**17], seed, device="cuda")
    state.mul_(3).add_(scratch[-(2**16) :]).remainder_(1_000_003)
    return state[-1].item(), vramscope.rescue()["count"]
step(0, 1)
"""


@pytest.mark.timeout(900)
def test_a_seeded_soak_of_a_thousand_rescues_hangs_nothing_and_changes_no_result(gpu):
    """Two thirds of the processes have a cache. One that has none asks for memory, which another's cache must give."""
    chance, counts, steps = random.Random(31), {}, 0
    with ThreadPoolExecutor(48) as pool:
        start = lambda _: gpu.script(SOAK, **QUICK, VRAMSCOPE_WAIT="1min", VRAMSCOPE_QUIET="1")  # noqa: E731
        scripts = {script.pid: script for script in pool.map(start, range(48))}
        expected = dict.fromkeys(scripts, 3 * (2**16 - 1))

        def step(pid, seed):
            expected[pid] = (3 * expected[pid] + seed) % 1_000_003
            value, counts[pid] = scripts[pid].value(f"step({seed}, 256)")
            assert value == expected[pid]

        list(pool.map(step, list(scripts)[:32], range(32)))
        Ballast(gpu).leave(100)
        running, stepped, last_start = {}, {}, time.monotonic()
        while sum(counts.values()) < 1000:
            assert time.monotonic() < last_start + 30, (counts, running, idle_notes(gpu))
            for pid in [pid for pid, future in running.items() if future.done()]:
                running.pop(pid).result()
            cached = {pid: sum(note["cached_bytes"].values()) for pid, note in sorted(idle_notes(gpu).items())}
            has_cache = {pid for pid, size in cached.items() if size >= 256 * MIB}
            # A note shows a step's cache only after a moment.
            stepped = {
                pid: then for pid, then in stepped.items() if pid not in has_cache and time.monotonic() < then + 5
            }
            takers = [pid for pid in cached if pid not in {*has_cache, *stepped, *running}]
            if takers and len(running) < min(4, len(has_cache)):
                taker = chance.choice(takers)
                running[taker] = pool.submit(step, taker, chance.randrange(1000))
                stepped[taker] = last_start = time.monotonic()
                steps += 1
                if steps % 100 == 0:
                    print(f"{sum(counts.values())} rescues in {steps} steps", flush=True)
            time.sleep(0.005)
        for future in running.values():
            future.result(90)
    print(f"{sum(counts.values())} rescues in {steps} steps")
