"""Records crates/analysis/tests/trends.json.gz on a real GPU: `PYTHONPATH=tests python tests/gpu/record_trends.py FILE`.

Programs that leak, and programs that only seem to, run side by side. The model's tests replay their ledgers.
"""

import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

from harness.lab import Lab

SECONDS = 120
START = """
import itertools, random, time, torch
from torch import nn
def layer(): return nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True, device="cuda")
def batch(length=128): return torch.randn(16, length, 512, device="cuda")
def train(length=128):
    output = model(batch(length))
    output.square().mean().backward(); optimizer.step(); optimizer.zero_grad()
    return output
def build(layers=2):
    global model, optimizer
    model = nn.Sequential(*[layer() for _ in range(layers)])
    optimizer = torch.optim.AdamW(model.parameters())
def loop():
    start = time.monotonic()
    for step in itertools.count():
        yield step, time.monotonic() - start
        time.sleep(0.1)
kept, total = [], 0
"""
# Each is the body of a loop that has `step`, and `age` in seconds.
RUNS = {
    "leak: outputs kept in a list": "kept.append(train().detach())",
    "leak: a summed loss": "train(); total += model[0].linear1(batch()).mean()",
    "leak: a slow one": "kept.append(train()[0].detach().clone())",
    "leak: a copy for each epoch": "train(); step % 50 or kept.append(torch.ones(2**26, device='cuda'))",
    "leak: a bare cudaMalloc": "train(); import raw_cuda; raw_cuda.allocate(2)",
    "leak: under batches of any length": "kept.append(train(random.randrange(32, 512))[:, :32].detach().clone())",
    "sound: steady training": "train()",
    "sound: batches of any length": "train(random.randrange(32, 1024))",
    "sound: warm-up, as layers load": "age < 12 and model.append(layer()); step % 10 or train(16)",
    "sound: a single step up": "train(); age > 50 and not kept and kept.append(torch.ones(2**29, device='cuda'))",
    "sound: a saw-tooth of 8 s": "kept.append(train().detach()); step % 70 or kept.clear()",
    "sound: evaluation and empty_cache": "train(1024 if step % 100 > 80 else 128); step % 100 or torch.cuda.empty_cache()",
    "sound: a cache that grows with the batches": "train(64 + 8 * (step // 10))",
    "sound: a saw-tooth of 40 s": "kept.append(train().detach()); step % 360 or kept.clear()",
    "sound: a buffer that fills for 45 s": "output = train().detach(); age < 45 and kept.append(output)",
}
FIELDS = ("total_bytes", "in_use_bytes", "unclaimed_bytes", "context_bytes")


def record(lab):
    server, scripts = lab.serve(), {name: lab.script() for name in RUNS}
    for script in scripts.values():
        script.send(START + "torch.optim.AdamW([torch.zeros(1)])")
    for name, script in scripts.items():
        script.process.stdout.readline()
        script.send(f"build()\nfor step, age in loop(): {RUNS[name]}")
    time.sleep(SECONDS)
    runs = {}
    for name, script in scripts.items():
        series = server.get("history", process=server.process_of(script.pid)["id"])["series"]
        (points,) = [one["points"] for one in series if one["device"] is not None]
        runs[name] = [[round(one["time"] - points[0]["time"], 2), *map(one.get, FIELDS)] for one in points]
        runs[name].append([round(time.time() - points[0]["time"], 2), *runs[name][-1][1:]])
    return runs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            Path(sys.argv[1]).write_bytes(gzip.compress(json.dumps(record(lab)).encode(), mtime=0))
        finally:
            lab.close()
