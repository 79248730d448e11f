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
        return _unsupported()
    try:
        if "vramscope" not in sys.modules and not _importers():
            _load(folder)
        _start(__import__("vramscope"), follow_forks)
    except Exception as error:
        return str(error) or repr(error)
    return ""


def boot_late(folder: str, follow_forks: bool = False) -> str:
    """Like `boot`, in a program that is running, and on any of its threads. It leaves ``sys.modules`` as it is."""
    if not _is_supported():
        return _unsupported()
    if _is_ending():
        return "The program is ending."
    try:
        if not _importers():
            scope = {"__name__": "vramscope._importer"}
            with open(folder + "/_importer.py", "rb") as source:
                exec(compile(source.read(), source.name, "exec"), scope)
            sys.meta_path.insert(0, scope["Importer"](folder))  # type: ignore[operator]
        # Of two that were added at the same moment, the first counts.
        importer = _importers()[-1]
        with importer.lock:
            _guard(importer)
            package = _load_without_collecting(importer)
            _start(package, follow_forks)
    except Exception as error:
        return str(error) or repr(error)
    return ""


def _importers() -> "list[Any]":
    return [finder for finder in sys.meta_path if type(finder).__module__ == "vramscope._importer"]


def _start(package: "Any", follow_forks: bool) -> None:
    package.start()
    if follow_forks:
        package._bridge.follow_forks()


def _guard(importer: "Any") -> None:
    def wait() -> None:
        """A child would inherit half-imported modules, and an interpreter that ends would abort this thread."""
        if importer.lock.acquire(timeout=_SECONDS):
            importer.lock.release()

    def wait_and_stop() -> None:
        """The probe's own handler is not run if it was registered while this one waited."""
        wait()
        if native := importer.modules.get("vramscope._native"):
            native.stop()

    importer.load("os").register_at_fork(before=wait)
    importer.load("atexit").register(wait_and_stop)


def _load_without_collecting(importer: "Any") -> "Any":
    """A collection would run the program's finalizers on this thread."""
    gc = importer.load("gc")
    threshold = gc.get_threshold()
    gc.set_threshold(_NEVER)
    try:
        return importer.load_package()
    finally:
        if gc.get_threshold()[0] == _NEVER:
            gc.set_threshold(*threshold)


def _unsupported() -> str:
    version = sys.version.split()[0] + sys.abiflags
    return "The probe needs CPython 3.10 or newer, with the GIL. This is " + version + "."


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
