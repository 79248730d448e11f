"""Imports the probe into a running program, and leaves ``sys.modules`` as it is.

Another thread may be in a loop over that dictionary, and would fail if it changed. So the probe's modules, and the
standard ones that the program lacks, go into a table of their own. The program gets the probe's when it imports
vramscope itself. `_boot` runs this file's text, and it may import only what every interpreter has loaded.
"""

import _thread
import builtins
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = "vramscope"
_bootstrap = sys.modules["_frozen_importlib"]
_external = sys.modules["_frozen_importlib_external"]


def _is_own(name: str) -> bool:
    return name.partition(".")[0] == _PACKAGE


class Importer:
    """It stays on `sys.meta_path`, where it finds only the probe, for the program."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.modules: "dict[str, Any]" = {}  # noqa: UP037
        self.lock = _thread.RLock()
        self.builtins = {**vars(builtins), "__import__": self.import_statement}
        self.standard = getattr(sys.modules.get("os"), "__file__", "").rpartition("/")[0]
        self.is_loading = False
        # For standard modules, since `os` and `collections` write to `sys.modules` as they are imported.
        self.system = type(sys)("sys")
        vars(self.system).update(vars(sys), modules=self.modules)

    def load_package(self) -> "Any":
        if _PACKAGE in sys.modules:
            return __import__(_PACKAGE)
        self.is_loading = True
        try:
            return self.load(_PACKAGE)
        finally:
            self.is_loading = False

    def import_statement(
        self, name: str, scope: "Any" = None, _: object = None, names: "Any" = (), level: int = 0
    ) -> "Any":
        if level:
            name = _bootstrap._resolve_name(name, scope["__package__"], level)
        if not self.is_loading and not _is_own(name):
            # The program has called one of the probe's functions, which needs more.
            return __import__(name, fromlist=names)
        if name == "sys" and not _is_own(scope["__name__"]):
            return self.system
        module = self.load(name)
        for part in names or ():
            if _is_own(name) and not hasattr(module, part):
                self.load(f"{name}.{part}")
        return module if names else self.load(name.partition(".")[0])

    def load(self, name: str) -> "Any":
        parent_name, _, own_name = name.rpartition(".")
        parent = self.load(parent_name) if parent_name else None
        if found := self.modules.get(name) or self.loaded_by_program(name):
            return found
        spec = self.locate(name, parent)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        module = self.modules[name] = _bootstrap.module_from_spec(spec)
        module.__builtins__ = self.builtins
        if parent_name in self.modules:
            setattr(parent, own_name, module)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del self.modules[name]
            raise
        return self.modules[name]

    def loaded_by_program(self, name: str) -> "Any":
        """A module of the standard library that is complete. The program may have its own `weakref.py`."""
        module = None if _is_own(name) else sys.modules.get(name)
        own = getattr(module, "__dict__", {})
        is_standard = (own.get("__file__") or self.standard).startswith(self.standard)
        return module if is_standard and not getattr(own.get("__spec__"), "_initializing", False) else None

    def locate(self, name: str, parent: "Any") -> "Any":
        if name == _PACKAGE:
            start = self.folder + "/__init__.py"
            return _external.spec_from_file_location(name, start, submodule_search_locations=[self.folder])
        path = sys.path[sys.path.index(self.standard) :] if self.standard in sys.path else sys.path
        return (
            _bootstrap.BuiltinImporter.find_spec(name)
            or _bootstrap.FrozenImporter.find_spec(name)
            or _external.PathFinder.find_spec(name, parent.__path__ if parent else path)
        )

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != _PACKAGE or name not in self.modules:
            return None
        start = self.modules[name].__spec__.origin
        return _external.spec_from_file_location(name, start, loader=self, submodule_search_locations=[self.folder])

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        with self.lock:
            sys.modules.update({name: own for name, own in self.modules.items() if _is_own(name)})
