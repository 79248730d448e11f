"""Each what-if's prediction, beside `max_memory_allocated` after that change is really made.

Every model has a process of its own, and each change is made to a new copy of it. The third step is the one that is
recorded or measured. The largest batch is tried under a limit of 10 GiB and, for two models, on the whole GPU beside the
other processes' contexts. Steps are timed in one process at a time. Each recording is told its batch size.

PEAK_MODELS is a pattern for the names of models or of their groups. With PEAK_FOLDER, each model's log and figures are saved there.
"""

import gzip
import json
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import MIB

ON_WHOLE_GPU = ("ResNet-50", "GPT-2")
LIMIT_BYTES = 10 * 2**30
# What a model may take at four times its batch.
PROCESS_BYTES = 15 * 2**30
OF_SIZE = {"batch": "Batch", "length": "Sequence length"}
FOLDER = os.environ.get("PEAK_FOLDER")


def error(predicted, real):
    return f"{predicted / MIB:.0f} against {real / MIB:.0f} MiB ({predicted / max(real, 1) - 1:+.1%})"


def judge(what_if, real):
    if isinstance(real, str):
        return real
    if what_if["peak_bytes"] is None:
        return f"no prediction, against {real / MIB:.0f} MiB"
    if (low := what_if["low_bytes"]) is None:
        return error(what_if["peak_bytes"], real)
    verdict = "holds" if low <= real <= what_if["high_bytes"] else "MISSES"
    return f"{low / MIB:.0f} to {what_if['high_bytes'] / MIB:.0f} {verdict}; {error(what_if['peak_bytes'], real)}"


def other_sizes(found, *recorded):
    """Each size is tried, also where there is no prediction for it."""
    for (change, noun), own in zip(OF_SIZE.items(), recorded, strict=True):
        for size in filter(None, (int((own or 0) * factor) for factor in (0.25, 0.5, 2, 4))):
            predicted = next(
                (it["peak_bytes"] for it in found["what_if"] if (it["change"], it[change]) == (change, size)), None
            )
            yield {
                "change": change,
                change: size,
                "title": f"{noun} of {size}",
                "peak_bytes": predicted,
                "low_bytes": None,
            }


def try_largest(script, name):
    batch = script.value(f"record(start({name!r}))")["largest_batch"]
    if batch is None:
        return "not given"
    sizes = (batch, math.ceil(1.1 * batch))
    peaks = [script.value(f"real_peak({name!r}, {{'change': 'batch', 'batch': {size}}})") for size in sizes]
    return ", ".join(f"{size} {'runs' if type(it) is int else 'fails'}" for size, it in zip(sizes, peaks, strict=True))


def save(name, log, **figures):
    log["functions"] = [(os.path.basename(file), function) for file, function in log["functions"]]
    text = json.dumps({**figures, "log": log}, separators=(",", ":"))
    Path(FOLDER, f"{re.sub('[ ,]+', '-', name.lower())}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))


def measure(lab, name, tries_all):
    log = lab.folder / f"{name}.json"
    script = lab.script("from step_trials import *", VRAMSCOPE_STEP_LOG=str(log))
    script.run(f"limit({LIMIT_BYTES})")
    lines = [f"the largest batch in 10 GiB: {try_largest(script, name)}"]
    script.run(f"limit(2**50); job = start({name!r})")
    lines.append(f"the batch that is found without being told: {script.value('record(job, False)')['batch']}")
    found, batch = script.value("[record(job), globals().pop('job').batch]")
    real = script.value(f"real_peak({name!r})")
    lines += [f"the peak, with a batch of {found['batch']}: {error(found['peak_bytes'], real)}", *found["notes"]]
    changes = [{**one, "curve_bytes": []} for one in found["what_if"] if tries_all and one["change"] not in OF_SIZE]
    changes += other_sizes(found, batch, script.value(f"length_of({name!r})"))
    reals = {one["title"]: script.value(f"real_peak({name!r}, {one!r})") for one in changes}
    lines += [f"{one['title']}: {judge(one, reals[one['title']])}" for one in changes]
    if FOLDER:
        ran = {title: it for title, it in reals.items() if type(it) is int}
        save(name, json.loads(log.read_text()), batch=batch, peak_bytes=real, changes=ran)
    if tries_all:
        parts = script.value(f"tracked(start({name!r}))")
        compared = lambda: (f"{it} {error(found['parts'][f'{it}_bytes'], parts[it])}" for it in parts if parts[it])  # noqa: E731
        lines.append(f"beside MemTracker: {parts if isinstance(parts, str) else '; '.join(compared())}")
    script.run("gc.collect(); torch.cuda.empty_cache()")
    print("\n    ".join([f"  {name}", *lines]), flush=True)
    return script


def run(lab):
    groups, gpu_bytes = lab.script("from step_trials import *").value("[GROUPS, torch.cuda.mem_get_info()[1]]")
    pattern = os.environ.get("PEAK_MODELS", "")
    names = [name for group, names in groups.items() for name in names if re.search(pattern, f"{group}: {name}")]
    timed = [name for name in names if name in groups["every what-if"]]
    with ThreadPoolExecutor(gpu_bytes // PROCESS_BYTES) as pool:
        scripts = {name: pool.submit(measure, lab, name, name in timed) for name in names}
    for name in timed:
        script = scripts[name].result()
        recorded, after = script.value(f"slowdown(start({name!r}))")
        lines = [f"a recorded step takes {recorded:.2f} times as long, and the next {after:.2f}"]
        lines += [f"the largest batch on the GPU: {try_largest(script, name)}" for _ in ON_WHOLE_GPU if _ == name]
        script.run("gc.collect(); torch.cuda.empty_cache()")
        print(f"  {name}", *lines, sep="\n    ", flush=True)
    failures = {name: script.exception() for name, script in scripts.items() if script.exception()}
    assert not failures, failures
    return f"{len(names)} models"
