"""Programs whose user does all that vramscope recommends end as untouched ones do, and lose what a safe action can free."""

import random
import shutil
import subprocess
import sys

import pytest
from harness import until
from harness.advice import DELETING, code_in, commands_in, follow, follow_holders, recommended
from harness.cases import FOLDER
from harness.generated import LEFTOVERS, Program
from harness.skips import require_package

CPU = ("--device", "cpu")


def start(lab, *prefix):
    """Runs `job.py` up to its pause."""
    job = lab.start([*prefix, sys.executable, "job.py"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert job.stdout.readline() == "PAUSE\n"
    return job


def finish(job):
    output = job.communicate("\n", timeout=120)[0]
    assert job.returncode == 0
    return output.splitlines()


def follow_the_shell(lab, pid, _):
    return follow_holders(lab, pid)[0]


def follow_the_api(lab, pid, _):
    """The page and `top` show these fields."""
    server = lab.serve()
    found = server.get(f"processes/{server.process_of(pid)['id']}/holders", device="cpu")
    remedies = {holder["best_remedy"]["action"] for holder in found["holders"] if holder["best_remedy"]}
    for action in (remedies | {recommended(found)}) - {None}:
        assert action not in DELETING
        path = f"actions/{server.act(pid, action, device='cpu').json()['id']}"
        until(lambda path=path: server.get(path)["state"] == "done")
    return "".join(f"To prevent it: {holder['prevention']}\n" for holder in found["holders"] if holder["prevention"])


def follow_the_magic(_, __, kernel):
    text = kernel.show("%vram --device cpu")["text/plain"]
    for words in commands_in(text, "%vram"):
        assert words[0] not in DELETING
        assert "stderr" not in kernel.show(f"%vram {' '.join(words)}", answer="y")
    return text


@pytest.mark.parametrize("seed", range(24))
def test_a_generated_script(lab, seed):
    dice, go = random.Random(seed), lab.folder / "go"
    (lab.folder / "job.py").write_text(source := Program(dice).script(dice))
    print(source)
    go.touch()
    *_, expected = finish(start(lab))
    go.unlink()

    job = start(lab, "vramscope", "run", "--")
    printed = dice.choice([follow_the_shell, follow_the_api])(lab, job.pid, None)
    if seed % 2:
        follow(lab, "".join(lab.command("reset", job.pid, *CPU, "--yes").communicate()))
    (lab.folder / "lines").write_text("\n".join(code_in(printed)))
    (lab.folder / "lines").rename(go)
    assert finish(job) == ["0", expected]


@pytest.mark.parametrize("seed", range(100, 112))
def test_a_generated_notebook(lab, seed):
    dice = random.Random(seed)
    program, leftovers = Program(dice), dice.choice([LEFTOVERS[:1], LEFTOVERS[1:2], LEFTOVERS])
    print(program.names, leftovers)
    untouched, kernel = lab.kernel(attach=False), lab.kernel()
    for one in (untouched, kernel):
        one.run(program.setup)
        one.run(program.steps(0, program.pause_at))
        for cell in leftovers:
            one.run(cell, may_fail=True)
    assert kernel.value("spare_count()") > 0

    printed = [follow_the_shell, follow_the_api, follow_the_magic][seed % 3](lab, kernel.pid, kernel)
    for line in code_in(printed):
        kernel.run(f"{line};")
    assert kernel.value("spare_count()") == 0
    assert not code_in(lab.cli("holders", kernel.pid, *CPU))
    for one in (untouched, kernel):
        one.run(program.steps(program.pause_at, 8))
    assert kernel.value(program.result) == untouched.value(program.result)


@pytest.mark.parametrize("name", sorted(file.stem for file in (FOLDER / "running").glob("*.py")))
def test_a_script_that_advice_could_break(lab, name):
    if "lightning" in name:
        require_package("lightning")
    shutil.copy(FOLDER / f"running/{name}.py", lab.folder / "job.py")
    expected = finish(start(lab))
    job = start(lab, "vramscope", "run", "--")
    follow_holders(lab, job.pid)
    # No name leads to a buffer whose address was saved as a number. `reset` deletes it, after saying that it cannot tell.
    for action in ["reclaim"] + ["reset"] * (name != "raw-pointer"):
        follow(lab, "".join(lab.command(action, job.pid, *CPU, "--yes").communicate()))
    assert finish(job) == expected
