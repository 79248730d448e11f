"""Loads the probe by path, into an interpreter that may never have heard of vramscope.

Its text is run, not imported, so that ``sys.path`` stays as it was.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# However this text is run, the holder search must not take its functions for the user's.
__name__ = "vramscope._boot"

# For how long a fork or an exit waits for a probe that is starting.
_SECONDS = 5
_NEVER = 2**31 - 99


def boot(folder: str, follow_forks: bool = False) -> str:
    """Start the probe of the package in ``folder``. Return why that failed, or nothing.

    It never raises: an error in a kernel would replace the user's last traceback.
    """
    if not _is_supported():
        return (
            "The probe needs CPython 3.10 or newer, with the GIL. This is "
            + sys.version.split()[0]
            + sys.abiflags
            + "."
        )
    try:
        if "vramscope" not in sys.modules:
            _load(folder)
        sys.modules["vramscope"].start()
        if follow_forks:
            sys.modules["vramscope._bridge"].follow_forks()
    except Exception as error:
        return str(error) or repr(error)
    return ""


def boot_late(folder: str, follow_forks: bool = False) -> str:
    """Like `boot`, in a program that is running, and on any of its threads."""
    import _thread
    import atexit
    import gc
    import os

    if _is_ending():
        return "The program is ending."
    booting = _thread.allocate_lock()
    booting.acquire()

    def wait() -> None:
        """A child would inherit half-imported modules, and an interpreter that ends would abort this thread."""
        if booting.acquire(timeout=_SECONDS):
            booting.release()

    def wait_and_stop() -> None:
        """The probe's own handler is not run if it was registered while this one waited."""
        wait()
        if native := sys.modules.get("vramscope._native"):
            native.stop()

    os.register_at_fork(before=wait)
    atexit.register(wait_and_stop)
    finder, threshold = _StandardFinder(), gc.get_threshold()
    try:
        # A collection would run the program's finalizers on this thread.
        gc.set_threshold(_NEVER)
        try:
            if "vramscope" not in sys.modules and _is_supported():
                _load(folder)
        finally:
            if gc.get_threshold()[0] == _NEVER:
                gc.set_threshold(*threshold)
        return boot(folder, follow_forks)
    except Exception as error:
        return str(error) or repr(error)
    finally:
        finder.stop()
        booting.release()


def _is_supported() -> bool:
    return sys.version_info >= (3, 10) and "t" not in sys.abiflags and sys.implementation.name == "cpython"


def _is_ending() -> bool:
    """Whether exit handlers have begun to run. The one that stops the probe would then come too late."""
    threading = getattr(sys.modules.get("threading"), "__dict__", None)
    frames = sys._current_frames()
    frame = frames.get(getattr(threading.get("_main_thread"), "ident", 0)) if threading else list(frames.values())[-1]
    while frame is not None and frame.f_back is not None:
        frame = frame.f_back
    name = frame and frame.f_code.co_name
    if threading:
        # A main thread that has ended waits there for the others, for as long as they run.
        return bool(threading.get("_SHUTTING_DOWN")) and name != "_shutdown"
    is_embedded = getattr(sys, "argv", [""]) == [""]
    return name not in (None, "<module>", "_run_module_as_main") and not is_embedded


class _StandardFinder:
    """Gives this thread the standard library's modules, where the program has files of its own with their names."""

    def __init__(self) -> None:
        import _thread
        import os

        self.thread: "int | None" = _thread.get_ident()  # noqa: UP037
        self.get_ident = _thread.get_ident
        self.standard = os.path.dirname(os.__file__)
        self.hidden = set()
        for entry in sys.path[: sys.path.index(self.standard)] if self.standard in sys.path else ():
            if os.access(entry or ".", os.R_OK) and os.path.isdir(entry or "."):
                self.hidden |= {name.partition(".")[0] for name in os.listdir(entry or ".")}
        self.hidden &= set(getattr(sys, "stdlib_module_names", ())) - set(sys.modules)
        self.found: "list[str]" = []  # noqa: UP037
        if self.hidden:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name not in self.hidden or self.get_ident() != self.thread:
            return None
        self.found.append(name)
        return sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, [self.standard])

    def stop(self) -> None:
        """It stays on the list, since a thread that is going through that would skip a finder if one were taken out."""
        self.thread = None
        for name in list(sys.modules):
            if name.partition(".")[0] in self.found:
                del sys.modules[name]


def _load(folder: str) -> None:
    # These are `importlib.util`'s. That module imports `threading` in some versions, which must exist only once.
    module_from_spec = sys.modules["_frozen_importlib"].module_from_spec
    spec_from_file_location = sys.modules["_frozen_importlib_external"].spec_from_file_location

    spec = spec_from_file_location("vramscope", folder + "/__init__.py", submodule_search_locations=[folder])
    if spec is None or spec.loader is None:
        raise ImportError("There is no package in " + folder)
    sys.modules["vramscope"] = module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules["vramscope"])
    except BaseException:
        del sys.modules["vramscope"]
        raise
