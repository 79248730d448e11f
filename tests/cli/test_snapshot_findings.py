"""Leaks and verdicts in snapshots that were taken at awkward moments, or of awkward programs."""

import pytest
from harness.snapshots import loaded, report, verdicts
from harness.traces import Program, snapshot_of

LEAK = [("leak", None, "job.py:7")]


def judged(lab, events):
    return verdicts(report(lab, snapshot_of(events)))


def test_sound_training_is_no_leak_wherever_it_is_cut_off(lab):
    (events,) = loaded("gpt2")["device_traces"][:1]
    assert [judged(lab, events[:end]) for end in range(700, 12600, 500)] == [[]] * 24


def test_a_real_leak_is_found_from_its_fourth_round_on_at_its_line(lab):
    (events,) = loaded("resnet-leak")["device_traces"][:1]
    found = [judged(lab, events[:end]) for end in range(4700, 9400, 470)]
    assert found == [[("leak", None, "train.py:11")]] * 10


def keeps(sizes, **how):
    """A loop that keeps a tensor of each of these sizes, and none for 0."""
    program = Program(how.pop("outermost", "<module>"))
    for mib in sizes:
        program.step()
        if mib:
            program.allocate(mib, 7, **how)
    return program


def keeps_the_last(count, sizes):
    program = Program()
    for mib in sizes:
        program.step()
        program.allocate(mib, 7)
        program.free(*program.live[:-count])
    return program


def clears_each_epoch():
    program = Program()
    for step in range(100):
        program.free(*program.live * (step % 35 == 0))
        program.step()
        program.allocate(200, 7)
    return program


def loads(through):
    program = Program()
    for _ in range(100):
        program.allocate(20, 7, through)
    return program


PROGRAMS = {
    "every step": (lambda: keeps([20] * 50), LEAK),
    "a model's output": (lambda: keeps([20] * 50, through="_call_impl"), LEAK),
    "late": (lambda: keeps([0] * 80 + [200] * 20), LEAK),
    "until the evaluation": (lambda: keeps([200] * 80 + [0] * 20), LEAK),
    "ever faster": (lambda: keeps([2 + 2 * (step**2 // 20) for step in range(100)]), LEAK),
    "under a constructor": (lambda: keeps([20] * 50, outermost="__init__"), LEAK),
    "in a function called load": (lambda: keeps([20] * 50, function="load"), LEAK),
    "torch.cat": (lambda: keeps_the_last(1, range(20, 1020, 20)), LEAK),
    "steady": (lambda: keeps([0] * 50), []),
    "warm-up": (lambda: keeps([200] * 20 + [0] * 80), []),
    "one step up": (lambda: keeps([0] * 50 + [900] + [0] * 20), []),
    "a bounded buffer": (lambda: keeps_the_last(25, [20] * 55), []),
    "a list for each epoch": (clears_each_epoch, []),
    "loading weights": (lambda: loads("load_file"), []),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_leaks_or_does_not(lab, name):
    make, expected = PROGRAMS[name]
    assert judged(lab, make().events) == expected


def test_a_leak_that_the_error_unwound_is_still_its_cause(lab):
    program = keeps([200] * 50)
    program.fail(200, 50)
    program.free(*program.live)
    assert judged(lab, program.events) == [("oom", "leak", None), *LEAK]


@pytest.mark.parametrize(
    ("live", "asked", "cause"),
    [(100, 20, "unknown"), (100, 200, "unknown"), (9000, 200, "live_data"), (9000, 20000, "too_large")],
)
def test_a_program_that_had_next_to_nothing_is_not_blamed(lab, live, asked, cause):
    program = Program()
    program.allocate(live, 7)
    program.fail(asked, 10)
    assert judged(lab, program.events) == [("oom", cause, None)]
