"""Records crates/store/demo/notebooks.jsonl.gz on a real GPU: `PYTHONPATH=tests python tests/gpu/record_demo.py FILE`.

Two notebooks and a script share the GPU. One notebook is interrupted in training, and is then cured.
"""

import signal
import sys
import tempfile
import time
from pathlib import Path

from harness.lab import Lab

LABEL = "Two notebooks and a script on an NVIDIA {}"
MODEL = """
import time, torch
from torch import nn
def transformer(layers, width):
    layer = nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True, device="cuda")
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
def fit(model, lengths, stop=False):
    optimizer = torch.optim.AdamW(model.parameters())
    for length in lengths:
        batch = torch.randn(16, length, 1536, device="cuda")
        loss = model(batch).square().mean()
        time.sleep(0.25)
        loss.backward(); optimizer.step(); optimizer.zero_grad(set_to_none=False)
        time.sleep(0.2)
    if stop:
        raise KeyboardInterrupt
"""
SERVICE = """
import time, torch
table = torch.empty(9 * 2**28, device="cuda")
for rows in [2, 5, 3, 9, 4, 7] * 99:
    scores = torch.ones(rows * 2**26, device="cuda"); time.sleep(1.1); del scores
"""


def record(lab, file):
    (lab.folder / "embed_service.py").write_text(SERVICE)
    lab.start([sys.executable, "embed_service.py"])
    tune, explore = (lab.kernel(JPY_SESSION_NAME=name) for name in ("finetune.ipynb", "explore.ipynb"))
    tune.run(MODEL + "torch.optim.AdamW([torch.zeros(1, device='cuda')]);")
    explore.run("""
import torch
torch.empty(2**33, dtype=torch.uint8, device="cuda")
first_rows = [torch.randn(2**16, 1024, device="cuda")[0] for _ in range(12)]
""")
    recorder = lab.command(
        "record", file, "--holders", "--label", LABEL.format(tune.value("torch.cuda.get_device_name().split()[1]"))
    )
    for cell in [
        "model = transformer(24, 1536)",
        "fit(model, [96, 128, 128, 192, 160, 256, 224, 256, 320, 256, 288, 320])",
        "embeddings = torch.randn(2**19, 1536, device='cuda'); embeddings",
        "total = sum(model.layers[0](torch.randn(16, 256, 1536, device='cuda')).mean() for _ in range(6))",
        "fit(transformer(32, 1536), [128, 192, 160, 256, 192, 224, 256, 192], stop=True)",
        "del embeddings",
    ]:
        time.sleep(1.5)
        tune.run(cell, may_fail=True)
    for action in ("empty-cache", "reclaim", "compact"):
        time.sleep(4)
        print(lab.cli(action, tune.pid, "--yes"))
    time.sleep(4)
    recorder.send_signal(signal.SIGINT)
    recorder.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lab = Lab(Path(folder))
        try:
            record(lab, Path(sys.argv[1]).resolve())
        finally:
            lab.close()
