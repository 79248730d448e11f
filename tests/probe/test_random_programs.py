"""Seeded random programs and actions: nothing is lost that the question did not list, and all accounts agree."""

import random

import pytest
from harness import until

SEEDS, ROUNDS = range(6), 25
NAMES = "abcd"

# `holdings` is the test's own account of who has which array. Each array has its serial number as its values.
SETUP = """
import gc, itertools, numpy, sys, types, weakref
serials, made, rate = itertools.count(), {}, 0.1
def new():
    array = numpy.full(2**13, next(serials)); made[int(array[0])] = weakref.ref(array); return array
lib = sys.modules["lib"] = types.ModuleType("lib"); lib.__file__ = "/env/site-packages/lib.py"
exec("TABLE = {-1: 0}\\nFIXED = None\\ndef put(key, value): TABLE[key] = value\\ndef fixed(): return FIXED", vars(lib))
def note(value): globals().setdefault("seen", []).append(value)
def inside(value):
    if isinstance(value, numpy.ndarray): return {int(value[0])}
    parts = vars(value) if isinstance(value, types.SimpleNamespace) else value
    parts = parts.values() if isinstance(parts, dict) else parts if isinstance(parts, list) else ()
    return set().union(*map(inside, parts))
def holdings():
    roots = {f"var:{name}": globals().get(name) for name in [*"abcd", "seen"]} | {f"out:{n}": v for n, v in Out.items()}
    roots |= {"global:lib.TABLE": lib.TABLE, "global:lib.FIXED": lib.FIXED}
    return [(id, serial) for id, value in roots.items() for serial in inside(value)]
def living_bytes():
    gc.collect(); return sum(reference().nbytes for reference in made.values() if reference() is not None)
def works():
    lib.put(-2, 0); lib.fixed(); return lib.TABLE[-1] == 0 and rate == 0.1
"""


def statement(dice):
    name, other = dice.choices(NAMES, k=2)
    value = dice.choice(["new()", "new()", "[new(), new()]", "{'k': new()}", "types.SimpleNamespace(k=new())"])
    value = dice.choice([value, value, f"globals().get({other!r})", f"[globals().get({other!r}), new()]"])
    return dice.choice(
        [
            *[f"{name} = {value}"] * 4,
            f"globals().pop({name!r}, 0); {name} = {value}",
            f"globals().pop({name!r}, 0);",
            f"type(globals().get({name!r})) is list and {name}.append(new());",
            f"lib.put({dice.randrange(4)}, {value})",
            f"lib.FIXED = {value}",
            f"note({value})",
            value,
        ]
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_unlisted_is_lost_and_the_accounts_agree(lab, seed):
    dice, kernel, server = random.Random(seed), lab.kernel(), lab.serve()
    kernel.run(SETUP)
    losses = 0

    def play(count):
        for _ in range(count):
            kernel.run(code := statement(dice))
            print(code)

    for _ in range(ROUNDS):
        play(dice.randrange(2, 6))
        action = dice.choice(["drop", "drop", "drop", "reclaim", "reset"])
        offered = [holder["id"] for holder in lab.holders(kernel.pid) if holder["droppable"]]
        if not offered:
            continue
        named = dice.sample(offered, min(len(offered), dice.randint(1, 2))) if action == "drop" else []
        shown = set(kernel.value("holdings()"))
        plan = server.act(kernel.pid, action, holders=named, device="cpu", dry_run=True).json()
        assert set(kernel.value("holdings()")) == shown

        play(changes := dice.choice([0, 0, 1, 3]))
        before, bytes_before = set(kernel.value("holdings()")), kernel.value("living_bytes()")
        report = server.act(kernel.pid, action, plan=plan["id"]).json()
        report = until(lambda id=report["id"]: (now := server.get(f"actions/{id}"))["state"] == "done" and now)
        print(action, named, plan, report)
        lost = before - set(kernel.value("holdings()"))
        listed, reported = ({loss["id"] for loss in one["losses"]} for one in (plan, report))
        losses += len(lost)

        assert {serial for _, serial in lost} <= {serial for id, serial in shown if id in listed}
        assert {id for id, _ in lost} == reported - {"out:_"} <= listed
        assert kernel.value("works()")
        assert report["freed_bytes"] == bytes_before - kernel.value("living_bytes()")
        assert report["predicted_bytes"] == plan["predicted_bytes"]
        assert changes or report["freed_bytes"] == plan["predicted_bytes"]
        assert bool(report["skipped"]) == (not lost) or action != "drop"
        fields = ("action", "state", "freed_bytes", "skipped")
        row = server.get("actions")["actions"][0]
        assert [row[field] for field in fields] == [report[field] for field in fields]
    assert losses >= 10
