"""Freeing a running rank's memory can hang its job. Here the launcher's variables make a rank of a stand-in's process."""

import subprocess
import sys

from harness import MIB, free_port, until
from harness.advice import commands_in
from harness.parts import PROGRAMS
from harness.terminal import Terminal
from playwright.sync_api import expect

START = "import raw_cuda as cuda; cuda.start(); cuda.churn(cuda.pool(), -256)"
SPIN = "import threading; threading.Thread(target=exec, args=['while True: pass'], daemon=True).start()"
RANK = {"RANK": "0", "WORLD_SIZE": "2"}


def test_no_action_runs_on_a_rank_without_a_confirmation_that_names_the_risk(standin):
    rank, server = standin.script(START, **RANK), standin.serve()
    text = standin.cli("holders", rank.pid)
    assert "can hang its job" in text and not commands_in(text)
    for action in ("empty-cache", "reclaim"):
        assert "can hang all of them" in standin.fails(action, rank.pid)
    assert "can hang all of them" in server.act(rank.pid, "empty_cache").text
    assert "hang or fail" in standin.cli("kill", rank.pid, "--dry-run")
    assert standin.ledger(rank.pid)["cached_bytes"] == 256 * MIB
    assert standin.json("empty-cache", rank.pid, "--yes")["freed_bytes"] == 256 * MIB


def test_a_job_of_one_rank_and_a_rank_that_acts_on_itself_are_not_asked(standin):
    alone, rank = standin.script(START, RANK="0", WORLD_SIZE="1"), standin.script(START, **RANK)
    assert standin.json("empty-cache", alone.pid)["freed_bytes"] == 256 * MIB
    assert rank.value("__import__('vramscope').empty_cache()['freed_bytes']") == 256 * MIB


def test_the_page_asks_before_it_empties_a_ranks_cache(standin, page):
    rank, server = standin.script(START, **RANK), standin.serve()
    page.goto(server.link)
    page.get_by_role("link", name="puppet.py").last.click()
    page.get_by_role("button", name="Empty cache").click()
    expect(page.get_by_role("dialog")).to_contain_text("can hang all of them")
    expect(page.get_by_role("heading", name="The job may hang")).to_be_visible()
    assert standin.ledger(rank.pid)["cached_bytes"] == 256 * MIB
    page.get_by_role("dialog").get_by_role("button", name="Empty cache").click()
    until(lambda: standin.ledger(rank.pid)["cached_bytes"] == 0)


def test_top_asks_before_it_empties_a_ranks_cache(standin):
    rank, view = standin.script(START, **RANK), Terminal(standin, "vramscope", "top", "--interval", "200ms")
    view.wait("puppet.py", "256 MiB")
    view.press("e", "Empty cache: puppet.py", "running rank")
    view.press("n", gone="running rank")
    assert standin.ledger(rank.pid)["cached_bytes"] == 256 * MIB
    view.press("e", "Empty cache: puppet.py", "running rank")
    view.press("y", "Freed 256 MiB")


def test_cleanup_leaves_a_busy_rank_alone_and_empties_an_idle_one(standin):
    busy, idle = standin.script(f"{START}; {SPIN}", **RANK), standin.script(START, **RANK)
    cleanup = lambda *more: standin.json("cleanup", "--idle", "1s", "--yes", *more)  # noqa: E731
    until(lambda: cleanup("--dry-run")["steps"])
    report = cleanup()
    assert [(step["pid"], step["freed_bytes"]) for step in report["steps"]] == [(idle.pid, 256 * MIB)]
    assert [(one["pid"], "could hang the job" in one["reason"]) for one in report["spared"]] == [(busy.pid, True)]
    assert standin.ledger(busy.pid)["cached_bytes"] == 256 * MIB


LIGHTNING = """import os, time, lightning, torch, raw_cuda as cuda
class Model(lightning.LightningModule):
    def __init__(self): super().__init__(); self.layer = torch.nn.Linear(2, 2)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters())
    def training_step(self, batch):
        cuda.start(); os.write(1, b"%d %d\\n" % (self.global_rank, os.getpid()))
        while not os.path.exists("stop"): time.sleep(0.1)
        os._exit(0)
quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", **quiet).fit(Model(), [torch.ones(2)] * 2)
"""


def test_lightnings_first_process_is_rank_0(standin):
    (standin.folder / "train.py").write_text(LIGHTNING)
    standin.stops.append((standin.folder / "stop").touch)
    environment = {"PYTHONPATH": str(PROGRAMS), "MASTER_PORT": str(free_port())}
    job = standin.start([sys.executable, "train.py"], stdout=subprocess.PIPE, **environment)
    pids = dict(map(int, job.stdout.readline().split()) for _ in range(2))
    assert [standin.listed(pids[rank])["rank"] for rank in (0, 1)] == [0, 1]
    assert "(2 ranks):" in standin.cli("ps")


def test_a_rank_that_no_variable_gives_is_read_from_its_process_group(standin):
    code = "import torch.distributed as dist; from torch.testing._internal.distributed.fake_pg import FakeStore"
    rank = standin.script(f"{START}; {code}; dist.init_process_group('fake', rank=5, world_size=8, store=FakeStore())")
    until(lambda: standin.listed(rank.pid)["rank"] == 5)
    assert "can hang all of them" in standin.fails("empty-cache", rank.pid)
