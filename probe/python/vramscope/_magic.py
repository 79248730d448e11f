"""``%vram``: the ledger, the holders and the actions, inline in any front end and with no server.

What it needs is imported when it is called, since a kernel's start waits for this module.
"""

from __future__ import annotations

import builtins

from . import _native, _peak_cell
from ._cell_output import display, usage_error
from ._typing import TYPE_CHECKING, Any
from ._where import on_main_thread

if TYPE_CHECKING:
    import argparse

_RESCUE_FLAGS = {
    "rescue": ("UP_TO", "off, empty-cache, reclaim or park"),
    "idle": ("TIME", "how long a process must be idle for reclaim and park"),
    "wait": ("TIME", "how long to wait for another job"),
    "spill": ("SIZE", "the most host RAM for what does not fit"),
    "park-after": ("TIME", "park this kernel once it has been idle this long"),
}


def register(shell: Any) -> None:
    def vram(line: str, cell: str | None = None) -> object:
        """Show where this process's GPU memory is, or free it. ``%vram --help`` lists the actions."""
        try:
            return _run(shell, line, cell)
        except _native.VramscopeError as error:
            raise usage_error(error) from None

    # IPython would evaluate whatever is in braces or after a dollar sign, and a key may have either.
    vram._ipython_magic_no_var_expand = True  # type: ignore[attr-defined]
    shell.register_magic_function(vram, "line_cell")
    _peak_cell.allow_await(shell)


def _grammar() -> argparse.ArgumentParser:
    import argparse

    actions = _native.actions()

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> Any:
            raise _native.VramscopeError(f"{message}. See `%vram --help`.")

    listed = "".join(f"\n  {name + ' HOLDER...' * takes:<19}{summary}" for name, summary, takes in actions)
    parser = Parser(
        "%vram",
        "%%vram [ACTION [HOLDER ...]] [OPTIONS]",
        "With no action, show the ledger, the holders and a map. `%vram owners` lists the owners, and a cell that\n"
        "starts with `%%vram peak` shows what uses memory at its peak. `%vram rescue` shows or changes what happens\n"
        f"when the driver refuses memory.\n\nactions:{listed}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
    )
    names = ["owners", "peak", "rescue", *(name for name, _, _ in actions)]
    parser.add_argument("action", nargs="?", type=_spelling, choices=names, metavar="ACTION", help="one of the above")
    parser.add_argument(
        "holders", nargs="*", metavar="HOLDER", help="a variable, a part such as model._cache, or an id"
    )
    parser.add_argument("--device", help="NVML's index, a UUID or cpu (default: every GPU in use, or else cpu)")
    parser.add_argument("--batch", type=int, help="for peak: the step's batch size")
    parser.add_argument("--back", action="store_true", help="for swap: return the memory to the GPU")
    for flag, (value, meaning) in _RESCUE_FLAGS.items():
        parser.add_argument(f"--{flag}", dest=flag, metavar=value, help=f"for rescue: {meaning}")
    parser.add_argument("--dry-run", action="store_true", help="show what would be freed and lost, and touch nothing")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask for confirmation")
    parser.add_argument("--all", action="store_true", help="list every holder")
    parser.add_argument("-h", "--help", action="store_true", help="show this text")
    return parser


def _spelling(typed: str) -> str:
    return typed.lower().replace("_", "-")


def _words(line: str) -> list[str]:
    """Split it as a shell would, but leave what is in brackets as Python has it: ``cache["a b"]``."""
    import re
    import shlex

    bare_brackets = r"""("[^"]*"|'[^']*')|(\[[^]]*])"""
    return shlex.split(re.sub(bare_brackets, lambda found: found[1] or shlex.quote(found[2]), line), comments=True)


def _run(shell: Any, line: str, cell: str | None) -> object:
    import json
    import re

    parser = _grammar()
    try:
        options = parser.parse_intermixed_args(_words(line))
    except ValueError as error:
        parser.error(str(error))
    if options.help:
        parser.print_help()
        return None
    if (options.action == "peak") != (cell is not None):
        raise _native.VramscopeError(
            "`%%vram peak` must be the first line of a cell that runs a step. Otherwise, use `%vram`."
        )
    if cell is not None:
        return _peak_cell.run(shell, cell, {"batch": options.batch, "device": options.device})
    settings = {flag: getattr(options, flag) for flag in _RESCUE_FLAGS}
    if options.action == "rescue":
        is_level = len(options.holders) == 1 and line.split()[:2] == ["rescue", options.holders[0]]
        if options.holders and not (is_level and settings["rescue"] is None):
            parser.error("`%vram rescue` takes only its options. Write values with no space, as in `--spill 4GiB`")
        print(_native.show_rescue(settings | dict(zip(["rescue"], options.holders, strict=False))))
        return None
    if any(settings.values()):
        parser.error("That option is only for `%vram rescue`")
    if options.action == "owners":
        print(_native.show_owners(options.device, options.all))
        return None
    if options.action is None:
        display(shell, _native.show_overview(options.device, options.all))
        return None

    def confirm(plan: tuple[str, str]) -> None:
        display(shell, plan)
        _confirm(options.action)

    request = {
        "action": options.action,
        "holders": [name for word in options.holders for name in re.split(r",(?![^[]*])", word) if name],
        "device": options.device,
        "dry_run": options.dry_run,
        "back": options.back,
    }
    display(shell, _native.run_action(json.dumps(request), options.yes, on_main_thread(), confirm))
    return None


def _confirm(action: str) -> None:
    try:
        answer = builtins.input("Go ahead? [y/N] ")
    except (EOFError, NotImplementedError):
        raise _native.VramscopeError(
            f"`{action}` needs confirmation, but input is not available. Add --yes to confirm."
        ) from None
    if answer.strip().lower() not in ("y", "yes"):
        raise _native.VramscopeError("Nothing was touched.")
