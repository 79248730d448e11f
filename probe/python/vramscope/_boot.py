"""Loads the probe by path, into an interpreter that may never have heard of vramscope.

Its text is run, not imported, so that ``sys.path`` stays as it was.
"""

import sys


def boot(folder: str, follow_forks: bool = False) -> str:
    """Start the probe of the package in ``folder``. Return why that failed, or nothing.

    It never raises: an error in a kernel would replace the user's last traceback.
    """
    if sys.version_info < (3, 10) or "t" in sys.abiflags or sys.implementation.name != "cpython":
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
