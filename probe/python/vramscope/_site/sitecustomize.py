"""`vramscope run` puts this folder on PYTHONPATH, so that every Python which the command starts runs this file.

It takes the folder off ``sys.path`` again, and runs the sitecustomize that it displaced. Any Python 3 can parse it.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    package = os.path.dirname(here)
    scope = vars(type(sys)("boot"))
    with open(os.path.join(package, "_boot.py"), "rb") as source:
        exec(compile(source.read(), source.name, "exec"), scope)
    failure = scope["boot"](package, True)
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
