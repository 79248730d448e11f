"""Tells when the program has imported a module, so that the probe never has to import it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import ModuleType

from ._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


class _Watch:
    """An import finder that leaves the finding to the others, and only adds a call to the loader that they give."""

    def __init__(self) -> None:
        self.waiting: dict[str, Callable[[ModuleType], object]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Taken out meanwhile, since another finder may ask all the others in turn too.
        if (then := self.waiting.pop(name, None)) is None:
            return None
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self.waiting[name] = then
        if spec is None or spec.loader is None or isinstance(spec.loader, type) or not hasattr(spec.loader, "__dict__"):
            return spec
        execute, overrides = spec.loader.exec_module, vars(spec.loader)

        def exec_module(module: ModuleType) -> None:
            overrides.pop("exec_module", None)
            execute(module)
            if module.__name__ == name:
                then(module)

        overrides.setdefault("exec_module", exec_module)
        return spec


_WATCH = _Watch()


def after_import(name: str, then: Callable[[ModuleType], object]) -> None:
    """Call ``then`` on the importing thread as soon as the module has run, or now if it has been imported."""
    if name in sys.modules:
        then(sys.modules[name])
        return
    _WATCH.waiting[name] = then
    if _WATCH not in sys.meta_path:
        sys.meta_path.insert(0, _WATCH)
