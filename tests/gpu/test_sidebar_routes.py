"""What the sidebar asks for, through a real Jupyter server, of a kernel that uses PyTorch on the GPU."""

import pytest
from harness import MIB, until
from harness.jupyter import Jupyter
from harness.skips import require_package
from jupyter_client import BlockingKernelClient

require_package("jupyter_server")

SETUP = """
import torch
model = torch.nn.Linear(8192, 8192, bias=False, device="cuda")
pieces, fillers = [], []
for _ in range(8):
    torch.empty(2**26, device="cuda")
    pieces.append(torch.rand(2**19, device="cuda"))
    fillers.append(torch.empty(2**26 - 2**19, device="cuda"))
del fillers
digest = lambda: [part.sum(dtype=torch.float64).item() for part in pieces]
before, weights = digest(), model.weight.detach().cpu()
"""


def test_compact_offload_and_park_free_what_they_say_and_the_kernel_goes_on(gpu):
    jupyter = Jupyter(gpu, app="jupyter_server")
    kernel = jupyter.start_kernel()
    client = BlockingKernelClient(connection_file=str(jupyter.home / f"JUPYTER_RUNTIME_DIR/kernel-{kernel}.json"))
    client.load_connection_file()
    client.start_channels(hb=False)
    gpu.cleanups.callback(client.stop_channels)
    client.wait_for_ready(120)

    def run(code):
        reply = client.execute(code, reply=True, timeout=120)["content"]
        assert reply["status"] == "ok", reply
        return jupyter.process_of(kernel, lambda one: one["memory"] and one["cell_running"] is False)

    def get(path):
        return jupyter.http.get(f"vramscope/api/v1/{path}").json()

    def send(request):
        started = jupyter.http.post(f"vramscope/api/v1/processes/{process['id']}/actions", json=request)
        assert started.is_success, started.text
        return until(lambda: (report := get(f"actions/{started.json()['id']}"))["state"] == "done" and report, 60)

    def act(**request):
        held, plan = gpu.nvml(process["pid"]), send(request | {"dry_run": True})
        report = send(request | {"plan": plan["id"]})
        assert report["freed_bytes"] == held - gpu.nvml(process["pid"])
        assert report["freed_bytes"] == pytest.approx(plan["predicted_bytes"], abs=16 * MIB)
        return report["freed_bytes"]

    process = run(SETUP)
    assert act(action="compact") >= 1800 * MIB
    holders = get(f"processes/{process['id']}/holders")["holders"]
    assert act(action="offload", holders=[one["id"] for one in holders if one["name"] == "model"]) == 256 * MIB
    act(action="park")
    assert gpu.nvml(process["pid"]) == 0
    run(
        "assert digest() == before and torch.equal(model.weight, weights); model.cuda()(torch.ones(8192).cuda()).sum().item()"
    )
    logged = [one for one in get(f"actions?process={process['id']}")["actions"] if one["action"] != "wake"]
    assert [get(f"actions/{one['id']}")["action"] for one in logged] == ["park", "offload", "compact"]
