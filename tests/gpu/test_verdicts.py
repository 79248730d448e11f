"""Jobs that run out of memory. Each verdict's advice is followed, and the job then finishes."""

import re
import sys

import pytest
from harness import until
from harness.lab import ROOT
from harness.skips import fills_the_gpu

LIMIT = """import torch
torch.cuda.set_per_process_memory_fraction(3 * 2**30 / torch.cuda.get_device_properties(0).total_memory)
"""
TRAINER = (
    LIMIT
    + """import transformers as hf
model = hf.LlamaForCausalLM(hf.LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32000, (256, 256))]
def trainer(metrics=None, reduce=None, **arguments):
    arguments = hf.TrainingArguments("out", max_steps=2, save_strategy="no", report_to=[], **arguments)
    return hf.Trainer(model, arguments, train_dataset=rows, compute_metrics=metrics, preprocess_logits_for_metrics=reduce)
"""
)
LIGHTNING = (
    LIMIT
    + """import lightning
class Task(lightning.LightningModule):
    def __init__(self): super().__init__(); self.net = torch.nn.Conv2d(1, 64, 3)
    def training_step(self, batch): return self.net(batch).relu().square().mean()
    def configure_optimizers(self): return torch.optim.SGD(self.parameters())
def fit(batch, **arguments):
    trainer = lightning.Trainer(max_steps=2, logger=False, enable_checkpointing=False, devices=1, **arguments)
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.rand(256, 1, 256, 256), batch))
"""
)
LOSSES = (
    LIMIT
    + """net, losses = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()).cuda(), []
def score(keep):
    for _ in range(200): losses.append(keep(net(torch.rand(4096, 1024, device="cuda")).sum()))
"""
)
SWEEP = (
    LIMIT
    + """import functools
class Trial:
    def __init__(self): self.net = torch.nn.Linear(4096, 4096, device="cuda")
    @functools.cache
    def rate(self): return 1
"""
)
ARENA = "import jax.numpy as jnp, numpy\nkeep = lambda move: [move(jnp.full(2**26, at, 'f4').block_until_ready()) for at in range(24)]\n"
# The program, the call that fails, words of the verdict, and the call that follows the advice.
JOBS = {
    "evaluation": (
        TRAINER,
        "trainer(lambda _: {}).evaluate(rows)",
        ["during evaluation", "`preprocess_logits_for_metrics`"],
        "trainer(lambda _: {}, lambda logits, _: logits.argmax(-1)).evaluate(rows)",
    ),
    "trainer": (
        TRAINER,
        "trainer(per_device_train_batch_size=32).train()",
        ["during training", "Halve `per_device_train_batch_size`"],
        "trainer(per_device_train_batch_size=16, gradient_accumulation_steps=2).train()",
    ),
    "lightning": (LIGHTNING, "fit(64)", ["`accumulate_grad_batches`"], "fit(32, accumulate_grad_batches=2)"),
    "losses": (LOSSES, "score(lambda loss: loss)", ["`losses` holds", "`.item()`"], "score(torch.Tensor.item)"),
    "sweep": (
        SWEEP,
        "for _ in range(99): Trial().rate()",
        ["a leak", "Trial.rate() cache", "`cache_clear()`"],
        "for _ in range(99): Trial().rate(); Trial.rate.cache_clear()",
    ),
    "jax": (ARENA, "keep(lambda it: it)", ["allowed", "`XLA_CLIENT_MEM_FRACTION`"], "keep(numpy.array)"),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_job_finishes_once_the_advice_is_followed(gpu, name):
    program, failing, words, cured = JOBS[name]

    def start(call):
        return gpu.command("run", "--", sys.executable, "-c", program + call, XLA_CLIENT_MEM_FRACTION="0.03")

    first, second = start(failing), start(cured)
    errors = first.communicate()[1]
    told = errors.partition("vramscope: ")[2]
    print(told or errors)
    assert [one for one in words if one not in told] == []
    assert [one for one in ("PID", "fragmentation", "unknown") if one in told] == []
    errors = second.communicate()[1]
    assert (second.returncode, "vramscope: " in errors) == (0, False), errors[-2000:]


# A script's arguments, words of the verdict, and what follows the advice: more arguments, or a replacement in its text.
SCRIPTS = {
    "trainer.py --mode eval --steps 4": (["during evaluation", "`preprocess_logits_for_metrics`"], "--argmax"),
    "trainer.py --mode long --steps 6 --long-at 4": (
        ["during training", "input was int64[8, 1536]", "`gradient_checkpointing=True`"],
        "--ckpt",
    ),
    "sweep.py --trials 40 --cap 5 --secs 0.06": (
        ["a leak", "`cache_clear()`"],
        ("gc.collect()", "Trial.warmup_steps.cache_clear(); gc.collect()"),
    ),
    "sweep.py --trials 24 --cap 5 --secs 0.06 --catch": (
        ["The program caught ", "`cache_clear()`"],
        ("gc.collect()", "Trial.warmup_steps.cache_clear(); gc.collect()"),
    ),
    "jax-arena.py": (["`kept`", "`XLA_CLIENT_MEM_FRACTION`"], (".block_until_ready())", ".sum().item())")),
}


@pytest.mark.parametrize("command", SCRIPTS)
def test_a_script_finishes_once_the_advice_is_followed(gpu, command):
    (file, *arguments), (words, cure) = command.split(), SCRIPTS[command]
    text = (ROOT / "tests/cases/errors" / file).read_text().replace("(2**30,)", "(2**28,)")
    (gpu.folder / file).write_text(text)
    (gpu.folder / "cured.py").write_text(text.replace(*cure) if type(cure) is tuple else text)
    # The arena and its arrays are made small, so that other tests can run beside it.
    run = lambda *words: gpu.command("run", "--", sys.executable, *words, XLA_CLIENT_MEM_FRACTION="0.12")  # noqa: E731
    errors = run(file, *arguments).communicate()[1]
    told = errors.rpartition("vramscope: ")[2]
    print(told)
    assert [one for one in words if one not in told] == []
    assert [one for one in ("PID", "fragmentation", "unknown", "a smaller batch") if one in told] == []
    second = run("cured.py", *arguments, *([] if type(cure) is tuple else [cure]))
    output, errors = second.communicate()
    assert (second.returncode, "vramscope: " in errors, "nan" in output) == (0, False, False), errors[-2000:]


def test_a_long_sample_is_set_beside_the_usual_ones_and_the_length_that_is_named_fits(gpu):
    script = ROOT / "tests/cases/errors/trainer.py"
    arguments = ["--mode", "long", "--steps", "16", "--long-at", "14", "--slow", "0.2"]
    errors = gpu.command("run", "--peak", "--", sys.executable, script, *arguments).communicate()[1]
    print(errors[errors.find("vramscope: ") :][:1500], errors.rpartition("vramscope: ")[2])
    assert "With a batch of 8, the step peaks at" in errors
    assert re.search(r"input was int64\[8, 1536\], and in the recorded step it was int64\[8, \d{3}\]", errors)
    length = int(re.search(r"`max_length=(\d+)` would have fitted", errors)[1])
    (gpu.folder / "cured.py").write_text(script.read_text().replace("S * 6", str(length)))
    assert length > 700
    assert gpu.command("run", "--", sys.executable, "cured.py", *arguments[:-2]).communicate()[0].count("DONE") == 1


@fills_the_gpu
def test_a_neighbours_cache_is_named_and_cleanup_makes_room(gpu):
    neighbour = gpu.script("import torch; kept = torch.ones(9, device='cuda')")
    neighbour.run("torch.empty(torch.cuda.mem_get_info()[0] - 2**32, dtype=torch.uint8, device='cuda')")
    until(lambda: gpu.listed(neighbour.pid)["idle_since"])
    job = ["run", "--", sys.executable, "-c", "import torch; torch.empty(2**31, device='cuda')"]
    errors = gpu.command(*job).communicate()[1]
    print(errors)
    assert re.search(rf"\(PID {neighbour.pid}\) holds .*, of which \d+.* GiB is cache. It has been idle", errors)
    assert "`vramscope cleanup`" in errors
    gpu.cli("cleanup", "--yes", "--pid", neighbour.pid)
    assert (gpu.command(*job).wait(), neighbour.value("kept.sum().item()")) == (0, 9)
