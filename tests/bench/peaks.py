"""Each what-if's prediction, beside `max_memory_allocated` after that change is really made.

Every model has a process of its own, and each change is made to a new copy of it. The third step is the one that is
recorded or measured. The largest batch is tried under a limit of 10 GiB and, for two models, on the whole GPU beside the
other processes' contexts. Steps are timed in one process at a time.

PEAK_MODELS is a pattern for the models' names. With PEAK_FOLDER, each model's log and figures are saved there.
"""

import gzip
import json
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import MIB

NAMES = "ResNet-50,BERT,GPT-2,Llama with LoRA,Llama generating,ResNet-50 evaluated,BERT evaluated,ViT,ConvNeXt,T5"
# Its peak is in the optimizer's step.
NAMES += ",GPT-2 on one short text"
ON_WHOLE_GPU = ("ResNet-50", "GPT-2")
LIMIT_BYTES = 10 * 2**30
FOLDER = os.environ.get("PEAK_FOLDER")


def error(predicted, real):
    return f"{predicted / MIB:.0f} against {real / MIB:.0f} MiB ({predicted / max(real, 1) - 1:+.1%})"


def judge(what_if, real):
    if isinstance(real, str):
        return real
    if (low := what_if["low_bytes"]) is None:
        return error(what_if["peak_bytes"], real)
    verdict = "holds" if low <= real <= what_if["high_bytes"] else "MISSES"
    return f"{low / MIB:.0f} to {what_if['high_bytes'] / MIB:.0f} {verdict}; {error(what_if['peak_bytes'], real)}"


def try_largest(script, name):
    batch = script.value(f"record(start({name!r}))")["largest_batch"]
    sizes = (batch, math.ceil(1.1 * batch))
    peaks = [script.value(f"real_peak({name!r}, {{'change': 'batch', 'batch': {size}}})") for size in sizes]
    return ", ".join(f"{size} {'runs' if type(it) is int else 'fails'}" for size, it in zip(sizes, peaks, strict=True))


def save(name, log, peak_bytes, changes):
    log["functions"] = [(os.path.basename(file), function) for file, function in log["functions"]]
    text = json.dumps({"peak_bytes": peak_bytes, "changes": changes, "log": log}, separators=(",", ":"))
    Path(FOLDER, f"{name.lower().replace(' ', '-')}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def measure(lab, name):
    log = lab.folder / f"{name}.json"
    script = lab.script("from step_trials import *", VRAMSCOPE_STEP_LOG=str(log))
    script.run(f"limit({LIMIT_BYTES})")
    lines = [f"the largest batch in 10 GiB: {try_largest(script, name)}"]
    script.run("limit(2**50)")
    found, real = script.value(f"record(start({name!r}))"), script.value(f"real_peak({name!r})")
    lines.append(f"the peak, with a batch of {found['batch']}: {error(found['peak_bytes'], real)}")
    changes = [{**one, "curve_bytes": []} for one in found["what_if"] if "largest" not in one["title"]]
    reals = [script.value(f"real_peak({name!r}, {one!r})") for one in changes]
    lines += [f"{one['title']}: {judge(one, it)}" for one, it in zip(changes, reals, strict=True)]
    if FOLDER:
        save(
            name, json.loads(log.read_text()), real, {one["title"]: it for one, it in zip(changes, reals, strict=True)}
        )
    parts = script.value(f"tracked(start({name!r}))")
    compared = lambda: (f"{it} {error(found['parts'][f'{it}_bytes'], parts[it])}" for it in parts if parts[it])  # noqa: E731
    lines.append(f"beside MemTracker: {parts if isinstance(parts, str) else '; '.join(compared())}")
    script.run("gc.collect(); torch.cuda.empty_cache()")
    return script, lines


def run(lab):
    names = [name for name in NAMES.split(",") if re.search(os.environ.get("PEAK_MODELS", ""), name)]
    with ThreadPoolExecutor(len(names)) as pool:
        results = list(pool.map(lambda name: measure(lab, name), names))
    for name, (script, lines) in zip(names, results, strict=True):
        recorded, after = script.value(f"slowdown(start({name!r}))")
        lines.append(f"a recorded step takes {recorded:.2f} times as long, and the next {after:.2f}")
        lines += [f"the largest batch on the GPU: {try_largest(script, name)}" for _ in ON_WHOLE_GPU if _ == name]
        script.run("gc.collect(); torch.cuda.empty_cache()")
        print(f"  {name}", *lines, sep="\n    ", flush=True)
    return f"{len(names)} models"
