"""See where this process's GPU memory is, find what holds it, and get it back.

    import vramscope

    for holder in vramscope.holders():
        print(holder["retained_bytes"], holder["path"])
    vramscope.reset(dry_run=True)["losses"]  # what a reset would delete
    vramscope.offload("model", "optimizer", device=0)

Results are the dictionaries that the HTTP API returns, with sizes in bytes and ``None`` for unknown. A failure raises
``vramscope.VramscopeError``, whose message names the cause and the fix. The readings and the actions start the probe if
it is not running yet.

A ``device`` is the index that ``nvidia-smi`` shows, a UUID or ``"cpu"``. By default it is every GPU that the process
uses.

With ``pid``, a reading or an action applies to that other process, through the ``vramscope`` command. Without a probe,
only that process's total is known.

Calling an action counts as confirming it. It returns a report with ``freed_bytes``, ``steps``, ``losses`` and,
if the requested action could not be done, the reason in ``skipped``. With ``dry_run=True`` it touches nothing, and
the report has ``predicted_bytes``. Call actions on the main thread: on other threads, only cached memory is returned.
An action on another process that is a running rank can hang its job: ``empty_cache`` refuses that, and any other
action's dry run has ``may_hang_ranks``.
"""

from __future__ import annotations

import os

from . import _binary, _bridge, _magic, _native, _steps, _where
from ._native import VramscopeError
from ._typing import Any

__all__ = [
    "VramscopeError",
    "cleanup",
    "clear",
    "compact",
    "drop",
    "empty_cache",
    "holders",
    "ledger",
    "offload",
    "owners",
    "peak",
    "phase",
    "ps",
    "reclaim",
    "rescue",
    "reset",
    "safe_point",
    "start",
    "swap",
]

_Device = int | str | None


def start() -> None:
    """Start this process's probe, so that it can be watched. Further calls do nothing."""
    _bridge.start()


def safe_point() -> None:
    """Run waiting actions. After the first call, actions run only here, and no longer interrupt the script."""
    if _where.on_main_thread():
        _native.safe_point(True)


def ledger(*, pid: int | None = None) -> list[dict[str, Any]]:
    """Return the ledger of each GPU that this process uses.

    Each has ``total_bytes``, and the five rows that add up to it: ``in_use_bytes``, ``cached_bytes``,
    ``stranded_bytes``, ``unclaimed_bytes`` and ``context_bytes``. Where the libraries count more than NVML does, the
    difference is in ``excess``. For another process with no working probe, the five rows are ``None``. If that
    process has a probe, its ``probe_trouble`` in ``ps`` says what is wrong.
    """
    if _binary.is_other(pid):
        if not os.path.exists(f"/proc/{pid}"):
            raise VramscopeError(f"There is no process with PID {pid}. `vramscope.ps()` lists the GPU processes.")
        return [one for process in ps() if process["pid"] == pid for one in process["memory"]]
    start()
    found: list[dict[str, Any]] = _parse(_native.ledgers())
    return found


def owners(*, pid: int | None = None) -> dict[str, Any]:
    """Return the library or purpose for which the driver allocated each byte.

    Each entry in ``devices`` has ``owners``, largest first. The owners and ``unnamed_bytes`` (owner unknown) add up to
    ``total_bytes``. Memory that was allocated before the probe started has no known owner, so call ``start`` before the
    GPU is first used. ``pinned_host`` has the owners of pinned host memory.
    """
    if _binary.is_other(pid):
        return dict(_binary.run("owners", {}, pid))
    start()
    found: dict[str, Any] = _parse(_native.owners())
    return found


def holders(device: _Device = None, *, pid: int | None = None) -> list[dict[str, Any]]:
    """Return what keeps memory alive, largest first.

    Each holder has an ``id`` that ``drop``, ``clear`` and ``offload`` take, a ``path`` to its memory, and
    ``retained_bytes``, the memory freed by dropping only that holder. ``best_remedy`` is the safe action that frees
    some of this memory, or None. The search pauses the program, and gives a warning if it ends early.
    """
    if _binary.is_other(pid):
        answer = _binary.run("holders", {"device": device}, pid)
    else:
        start()
        answer = _parse(_native.holders(None if device is None else str(device), _where.on_main_thread()))
    if answer["incomplete"]:
        import warnings

        warnings.warn(f"The search ended early. {answer['incomplete']}", stacklevel=2)
    found: list[dict[str, Any]] = answer["holders"]
    return found


def peak(batch: int | None = None, device: _Device = None, *, pid: int | None = None) -> _steps.RecordedStep:
    """Record the PyTorch step in a ``with`` block, and report what uses memory at the peak and how to lower it.

    Afterwards the block's ``result`` has ``peak_bytes``, its ``parts``, ``modules``, ``lines`` and ``tensors``, the
    ``largest_batch`` that fits, and in ``what_if`` the peak after each change that applies. ``batch`` is the step's
    batch size. By default it comes from the step's DataLoader or layers, if they show it. The default device is the GPU
    with the highest peak or, before CUDA has started, the CPU. With a ``pid``, the call itself waits for that process's
    next step, and the returned object already has the ``result``. For JAX, ``compiled`` has XLA's own analysis.
    """
    if batch is not None and (type(batch) is not int or batch < 1):
        raise VramscopeError(f"The batch size must be a whole number of at least 1, not {batch!r}.")
    if _binary.is_other(pid):
        return _steps.RecordedStep({}, _binary.run("peak", {"batch": batch, "device": device}, pid))
    start()
    return _steps.RecordedStep({"batch": batch, "device": None if device is None else str(device)})


def phase(name: str) -> _steps.Phase:
    """Mark a ``with`` block as a span with this name on the timeline, with its own peak."""
    start()
    return _steps.Phase(str(name))


def empty_cache(device: _Device = None, *, dry_run: bool = False, pid: int | None = None) -> dict[str, Any]:
    """Return the free blocks of every library's pool. Nothing is lost."""
    return _act("empty_cache", device, dry_run, pid)


def reclaim(device: _Device = None, *, dry_run: bool = False, pid: int | None = None) -> dict[str, Any]:
    """Free memory held only by stored errors, outputs, garbage and libraries' caches. Variables are kept."""
    return _act("reclaim", device, dry_run, pid)


def compact(device: _Device = None, *, dry_run: bool = False, pid: int | None = None) -> dict[str, Any]:
    """Move live PyTorch tensors together, so that stranded memory is returned. Saved raw pointers become invalid."""
    return _act("compact", device, dry_run, pid)


def swap(
    *holders: str, back: bool = False, device: _Device = None, dry_run: bool = False, pid: int | None = None
) -> dict[str, Any]:
    """Move the memory of holders or their parts to host RAM. Their tensors stay CUDA tensors, and are slower to read.

    With ``back``, return the memory to the GPU: that of the named holders or, with none, all of it.
    """
    return _act("swap", device, dry_run, pid, holders, back=bool(back))


def reset(device: _Device = None, *, dry_run: bool = False, pid: int | None = None) -> dict[str, Any]:
    """Delete every variable that holds memory on the device, then reclaim. Names that a script's code uses stay."""
    return _act("reset", device, dry_run, pid)


def drop(*holders: str, device: _Device = None, dry_run: bool = False, pid: int | None = None) -> dict[str, Any]:
    """Delete holders or their parts, each given by its id or as it is written: ``"model._cache"``."""
    return _act("drop", device, dry_run, pid, holders)


def clear(*holders: str, device: _Device = None, dry_run: bool = False, pid: int | None = None) -> dict[str, Any]:
    """Empty lists, dictionaries, sets, deques, function caches or PyTorch's containers, in place."""
    return _act("clear", device, dry_run, pid, holders)


def offload(*holders: str, device: _Device = None, dry_run: bool = False, pid: int | None = None) -> dict[str, Any]:
    """Move the PyTorch tensors of holders or their parts to host RAM, in place."""
    return _act("offload", device, dry_run, pid, holders)


def ps(device: _Device = None) -> list[dict[str, Any]]:
    """Return every process of this host that holds GPU memory or has a probe, with its ledgers in ``memory``."""
    return list(_binary.run("ps", {"device": device})["processes"])


def cleanup(
    need_bytes: int | None = None,
    *,
    up_to: str = "empty_cache",
    idle_seconds: float = 3600,
    wait_seconds: float | None = None,
    pids: list[int] | None = None,
    users: list[str] | None = None,
    notebooks: bool = False,
    exclude: list[str] | None = None,
    device: _Device = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Free GPU memory on this host with the least harm, as ``vramscope cleanup --yes`` does.

    Caches are emptied first. Then processes that have been idle for ``idle_seconds`` get ``"reclaim"``, ``"park"``,
    ``"reset"`` and ``"kill"``, in that order, as far as ``up_to``. The cleanup stops when one GPU has ``need_bytes``
    free. The report's ``met`` says whether that was reached.
    """
    lists = {"pid": pids, "user": users, "exclude": exclude}
    if any(isinstance(one, str | int) for one in lists.values()):
        raise VramscopeError("Give `pids`, `users` and `exclude` as lists, as in pids=[4121].")
    if any(one is not None and not one for one in (pids, users)):
        raise VramscopeError("An empty `pids` or `users` selects no process. Leave it out to include every process.")
    options: dict[str, object] = {name: one and list(one) for name, one in lists.items() if one}
    options |= {
        "up-to": up_to,
        "idle": f"{round(1000 * idle_seconds)}ms",
        "device": device,
        "yes": True,
    }
    options |= {"need": need_bytes and f"{int(need_bytes)}B", "notebooks": bool(notebooks), "dry-run": bool(dry_run)}
    return dict(_binary.run("cleanup", options | {"wait": f"{round(1000 * wait_seconds)}ms" if wait_seconds else None}))


def rescue(
    rescue: str | None = None,
    *,
    idle_seconds: float | None = None,
    wait_seconds: float | None = None,
    spill_bytes: int | None = None,
    park_after_seconds: float | None = None,
    pid: int | None = None,
) -> dict[str, Any]:
    """Change what happens when the driver refuses this process memory, and return all the settings.

    ``rescue`` is the strongest action on idle processes: ``"off"``, ``"empty_cache"``, ``"reclaim"`` or ``"park"``. The
    last two need a process that has been idle for ``idle_seconds``. A request then waits up to ``wait_seconds`` for
    another job, and PyTorch gets up to ``spill_bytes`` of host RAM. The process parks itself after
    ``park_after_seconds`` of idleness. Zero turns each of those three off, and ``None`` leaves a setting as it is.
    """
    import json

    if not isinstance(rescue, str | None):
        raise VramscopeError(f'`rescue` must be "off", "empty_cache", "reclaim" or "park", and not {rescue!r}.')
    times = {"idle": idle_seconds, "wait": wait_seconds, "park_after": park_after_seconds}
    if not all(
        one is None or (isinstance(one, int | float) and 0 <= one < 2**63) for one in (*times.values(), spill_bytes)
    ):
        raise VramscopeError(
            "Give each time as a number of seconds, and `spill_bytes` as a number of bytes, from 0 up."
        )
    size = None if spill_bytes is None else int(spill_bytes)
    if _binary.is_other(pid):
        options = {name.replace("_", "-"): f"{round(1000 * one)}ms" for name, one in times.items() if one is not None}
        return dict(
            _binary.run("rescue", {"rescue": rescue, "spill": None if size is None else f"{size}B", **options}, pid)
        )
    start()
    change = {"rescue": rescue, "spill_bytes": size} | {f"{name}_seconds": one for name, one in times.items()}
    status: dict[str, Any] = _parse(_native.rescue(json.dumps(change, default=str)))
    return status


def load_ipython_extension(shell: object) -> None:
    """Serve ``%load_ext vramscope``: start the probe, and add ``%vram``."""
    start()
    _magic.register(shell)


def _act(
    action: str, device: _Device, dry_run: bool, pid: int | None, names: tuple[str, ...] = (), **flags: bool
) -> dict[str, Any]:
    import json

    if not all(isinstance(name, str) for name in names):
        raise VramscopeError(f'Name each holder in quotes, as in vramscope.{action}("model").')
    if _binary.is_other(pid):
        options: dict[str, object] = {"device": device, "dry-run": bool(dry_run), "yes": action != "empty_cache"}
        return dict(_binary.run(action.replace("_", "-"), options | flags, pid, *names))
    start()
    request = {"action": action, "dry_run": bool(dry_run), "holders": names, **flags}
    if device is not None:
        request["device"] = str(device)
    report: dict[str, Any] = _parse(_native.act(json.dumps(request), _where.on_main_thread()))
    return report


def _parse(text: str) -> Any:
    # Imported late: `vramscope run` loads this package into every Python process, and most never call it.
    import json

    return json.loads(text, object_hook=_mark_addresses)


class _Address(int):
    """A plain integer that points into a tensor would keep that tensor from being moved."""


def _mark_addresses(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {"blocks": list(map(_Address, fields["blocks"]))} if "block_sizes" in fields else fields
