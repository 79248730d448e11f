"""Does whatever vramscope advises, as a trusting user would."""

import re
import shlex

DELETING = {"drop", "clear", "reset", "offload", "kill"}
ASKING = DELETING | {"reclaim", "compact", "swap", "park"}


def commands_in(text, start="vramscope"):
    """The words of each command that the text prints."""
    return [shlex.split(command) for command in re.findall(rf"`{start} ([^`]+)`", text)]


def code_in(text):
    return re.findall(r"To prevent it: (.*)", text)


def recommended(found):
    return found["recommended"] and found["recommended"]["action"]


def follow(lab, text):
    """Run each command in the text, and those in what they print. Return all that was printed, and the actions that ran."""
    done, printed, waiting = [], [text], commands_in(text)
    while waiting:
        if (words := waiting.pop(0)) not in done:
            assert words[0] not in DELETING, f"{words[0]} was recommended in: {printed}"
            done.append(words)
            printed.append(lab.cli(*words, *["--yes"] * (words[0] in ASKING)))
            waiting += commands_in(printed[-1])
    return "\n".join(printed), [words[0] for words in done]


def follow_holders(lab, pid, device="cpu"):
    """The same for `holders`, whose text must agree with its data."""
    found = lab.json("holders", pid, "--device", device)
    remedies = {holder["best_remedy"]["action"] for holder in found["holders"] if holder["best_remedy"]}
    assert not DELETING & (remedies | {recommended(found)})
    text = lab.cli("holders", pid, "--device", device)
    print(text)
    assert len(commands_in("\n".join(text.splitlines()[:2]))) <= 1
    return follow(lab, text)
