"""`vramscope run` puts this folder on PYTHONPATH, so that every Python which the command starts runs this file.

It takes the folder off ``sys.path`` again, and runs the sitecustomize that it displaced. Any Python 3 can parse it.
"""

import os
import sys


def _boot(package: str) -> str:
    """Load the probe as if it imported nothing, since the program may have a `types.py` or `opcode.py` of its own."""
    path, before = list(sys.path), set(sys.modules)
    standard = os.path.dirname(os.__file__)
    sys.path.sort(key=lambda entry: entry not in (standard, os.path.join(standard, "lib-dynload")))
    try:
        scope = vars(type(sys)("boot"))
        with open(os.path.join(package, "_boot.py"), "rb") as source:
            exec(compile(source.read(), source.name, "exec"), scope)
        return str(scope["boot"](package, True))
    finally:
        sys.path[:] = path
        for name in set(sys.modules) - before:
            if name.partition(".")[0] not in ("vramscope", *sys.builtin_module_names):
                del sys.modules[name]


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    failure = _boot(os.path.dirname(here))
    if failure:
        sys.stderr.write("vramscope: this process gets no probe. " + failure + "\n")

    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()
