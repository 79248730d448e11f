"""Records crates/store/demo/story.jsonl.gz on a real GPU: `PYTHONPATH=tests python tests/gpu/record_demo.py FILE`.

It needs a GPU of 80 GB or more to itself. Every program runs with the default settings, and the captions' figures are
those that the actions reported.
"""

import gzip
import json
import signal
import sys
import tempfile
import time
from pathlib import Path

from harness import until
from harness.lab import Lab
from harness.recordings import written_records

TRANSFORMER = """
import torch
from torch import nn
torch.set_float32_matmul_precision("high")
def transformer(layers, width):
    layer = nn.TransformerEncoderLayer(width, 16, 4 * width, batch_first=True, device="cuda")
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
"""
FIT = """
import time
def fit(model, steps):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        loss = model(torch.randn(16, 128, 1536, device="cuda")).square().mean()
        time.sleep(0.3)
        if step == steps:
            raise KeyboardInterrupt
        loss.backward(); optimizer.step(); optimizer.zero_grad(set_to_none=False)
        time.sleep(0.2)
fit(transformer(1, 1536), 0)
embeddings = torch.randn(2**16, 1536, device="cuda")
"""
# It leaves the others enough for all but the long batch.
EXPLORE = """
import torch
torch.empty(torch.cuda.mem_get_info()[1] - 46 * 2**30, dtype=torch.uint8, device="cuda")
centroids = torch.randn(256, 256, device="cuda")
"""
SERVE = """
import itertools, os, time, torch
class Service:
    def __init__(self):
        self.model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(4))).cuda()
        self.results = {}
    @torch.no_grad()
    def handle(self, request):
        self.results[request] = self.model(torch.randn(1024, 4096, device="cuda"))
service = Service()
service.handle(0)
while not os.path.exists("go"):
    time.sleep(0.05)
for request in itertools.count():
    service.handle(request)
    time.sleep(0.16)
"""
TRAIN = f"""{TRANSFORMER}
import os, time
model = transformer(12, 1024)
optimizer = torch.optim.AdamW(model.parameters())
for lengths in torch.utils.data.DataLoader(range(10**6), batch_size=32):
    is_long = os.path.exists("long")
    batch = torch.randn(len(lengths), 1664 if is_long else 384, 1024, device="cuda")
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    open("trained", "w").close()
    if is_long:
        os.remove("long")
    time.sleep(0.1)
"""


class Story:
    def __init__(self, lab, gpu_name):
        self.lab, self.file, self.captions = lab, lab.folder / "story.jsonl", []
        label = f"Two notebooks and two scripts on an {gpu_name}"
        self.recorder = lab.command("record", self.file, "--holders", "--label", label)
        self.start = self.wait_for(lambda record: record["type"] == "state")["time"]
        self.ids = {one["name"]: one["id"] for one in lab.json("ps")["processes"]}

    def wait_for(self, is_wanted):
        return until(lambda: time.sleep(0.2) or next(filter(is_wanted, written_records(self.file)), None), 40)

    def tell(self, title, text, about=None, view=None, seconds=0):
        since = time.time() if self.captions else self.start
        self.captions.append(
            {"time": since, "title": title, "text": text, "process": self.ids.get(about), "view": view}
        )
        time.sleep(seconds)

    def save(self, file):
        self.recorder.send_signal(signal.SIGINT)
        self.recorder.wait()
        hello, *records = written_records(self.file)
        lines = [json.dumps(one, separators=(",", ":")) for one in [hello | {"captions": self.captions}, *records]]
        file.write_bytes(gzip.compress("".join(f"{line}\n" for line in lines).encode()))


def gib(size_bytes):
    return f"{size_bytes / 2**30:.1f} GiB"


def reclaim_a_notebook(story, tune):
    story.tell("Overview", "Two notebooks and two scripts share this GPU. Watch, or click any process.", seconds=3)
    tune.run("model = transformer(24, 1536)")
    story.tell("Stuck notebook", "A model is trained, interrupted and then deleted.", "finetune.ipynb")
    tune.run("fit(model, 7)", may_fail=True)
    time.sleep(0.5)
    tune.run("del model; torch.cuda.empty_cache()")
    time.sleep(1.5)
    text = "`del model` and `empty_cache()` did not help, because the traceback still refers to the model."
    story.tell("Stuck notebook", text, "finetune.ipynb", seconds=7)
    report = story.lab.json("reclaim", tune.pid, "--yes")
    text = f"Reclaim freed {gib(report['freed_bytes'])} with no restart, and the notebook kept its variables."
    story.tell("Stuck notebook", text, "finetune.ipynb", seconds=5)


def swap_a_leak(story, server):
    found = story.wait_for(lambda record: record["type"] == "holders" and record["process"] == story.ids["serve.py"])
    part = found["holders"]["holders"][0]["best_remedy"]["part"]
    story.tell("Leak", f"This server grows with every request, and `{part}` holds the memory.", "serve.py", seconds=8)
    report = story.lab.json("swap", server.pid, part, "--yes")
    text = f"Swap moved {gib(report['freed_bytes'])} to host RAM. The server kept running, and can still read every result."
    story.tell("Leak", text, "serve.py", seconds=6)


def explain_a_peak(story, job):
    story.lab.cli("peak", job.pid)
    story.wait_for(lambda record: record["type"] == "peak")
    text = "One recorded step shows what fills the memory at its peak, and what would lower that peak."
    story.tell("Peak", text, "train.py", "peak", seconds=9)


def rescue_a_job(story):
    text = "train.py is about to get a batch that does not fit. explore.ipynb is idle, and holds only cache."
    story.tell("Rescue", text, seconds=6)
    (story.lab.folder / "long").touch()
    rescue = story.wait_for(lambda record: record.get("kind") == "rescue")["rescue"]
    freed = gib(sum(step["freed_bytes"] for step in rescue["steps"]))
    text = f"vramscope held the refused request and freed {freed} of the idle cache. The job saw no error."
    story.tell("Rescue", text, "train.py", seconds=7)


def record(lab, file):
    explore, tune = (lab.kernel(JPY_SESSION_NAME=name) for name in ("explore.ipynb", "finetune.ipynb"))
    explore.run(EXPLORE)
    # The story takes long enough for the notebook to have been idle for a minute by its end.
    ready = time.time() + 15
    for name, code in [("serve.py", SERVE), ("train.py", TRAIN)]:
        (lab.folder / name).write_text(code)
    server, job = (lab.start(["vramscope", "run", "--", "python3", name]) for name in ("serve.py", "train.py"))
    tune.run(TRANSFORMER + FIT + "torch.cuda.empty_cache()")
    until((lab.folder / "trained").exists, 90)
    time.sleep(max(0, ready - time.time()))
    (lab.folder / "go").touch()
    story = Story(lab, tune.value("torch.cuda.get_device_name().split(' 80GB')[0]"))
    try:
        reclaim_a_notebook(story, tune)
        swap_a_leak(story, server)
        explain_a_peak(story, job)
        rescue_a_job(story)
        assert server.poll() is job.poll() is None
    finally:
        story.save(file)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        # A line of code is named with its folder.
        (project := Path(folder, "project")).mkdir()
        lab = Lab(project)
        try:
            record(lab, Path(sys.argv[1]).resolve())
        finally:
            lab.close()
