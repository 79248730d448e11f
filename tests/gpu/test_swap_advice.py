"""Unmodified programs that leak end with the same output after `holders`' advice is followed in mid-run."""

import subprocess
import sys

import pytest
from harness import MIB
from harness.advice import follow_holders
from harness.swaps import both_allocators

START = """
import collections, functools, hashlib, torch
from torch import nn
torch.manual_seed(0); torch.backends.cudnn.deterministic = True
def pause(): print("PAUSE", flush=True); input()
def report(*tensors): print(hashlib.sha256(b"".join(it.detach().cpu().numpy().tobytes() for it in tensors)).hexdigest())
"""
PROGRAMS = {
    "q-learning with a replay buffer": """
class Agent:
    def __init__(self):
        self.net = nn.Sequential(nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Flatten(), nn.LazyLinear(6)).cuda()
        self.replay = collections.deque(maxlen=10_000)
agent = Agent()
agent.net(torch.zeros(1, 4, 84, 84, device="cuda"))
optimizer = torch.optim.RMSprop(agent.net.parameters(), 1e-4)
for step in range(160):
    agent.replay.append((torch.rand(32, 4, 84, 84, device="cuda"), torch.rand(32, 6, device="cuda")))
    frames, target = agent.replay[torch.randint(len(agent.replay), ()).item()]
    nn.functional.huber_loss(agent.net(frames), target).backward()
    optimizer.step(); optimizer.zero_grad()
    if step == 120: pause()
report(*agent.net.parameters())
""",
    "features that a hook collects": """
from torchvision.models import mobilenet_v3_small
def main():
    model, features = mobilenet_v3_small().cuda().eval(), collections.defaultdict(list)
    model.features[0].register_forward_hook(lambda module, inputs, output: features["stem"].append(output))
    with torch.inference_mode():
        for step in range(30):
            model(torch.rand(32, 3, 224, 224, device="cuda"))
            if step == 20: pause()
    report(torch.stack([it.mean((2, 3)) for it in features["stem"]]))
main()
""",
    "a memoised encoder": """
from transformers import BertConfig, BertModel
bert = BertModel(BertConfig(num_hidden_layers=2, attn_implementation="eager")).cuda().eval()
@functools.cache
@torch.no_grad()
def encode(document): return bert(torch.arange(document, document + 8 * 256, device="cuda").view(8, 256))[0]
scores = []
for step in range(120):
    scores.append((encode(step) * encode(step // 2)).sum().cpu())
    if step == 90: pause()
report(*scores)
""",
}


@both_allocators
@pytest.mark.parametrize("name", PROGRAMS)
def test_following_the_advice_frees_the_leak_and_changes_no_result(gpu, name, allocator):
    (gpu.folder / "job.py").write_text(START + PROGRAMS[name])
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "CUBLAS_WORKSPACE_CONFIG": ":4096:8", **allocator}
    alone, job = (
        gpu.start([*prefix, sys.executable, "job.py"], **options) for prefix in ([], ["vramscope", "run", "--"])
    )
    assert alone.stdout.readline() == job.stdout.readline() == "PAUSE\n"
    before = gpu.nvml(job.pid)
    # The first advice may be `reclaim`, for the cache.
    actions = [action for _ in range(2) for action in follow_holders(gpu, job.pid, 0)[1]]
    print(actions, before // MIB, gpu.nvml(job.pid) // MIB)
    assert "swap" in actions
    assert before - gpu.nvml(job.pid) > 350 * MIB
    assert (job.communicate("\n")[0], job.returncode) == (alone.communicate("\n")[0], 0)
