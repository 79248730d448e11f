"""Tells the search where roots are, and which references belong to one holder. The Rust side is `search/context.rs`."""

from __future__ import annotations

import _thread
import atexit
import builtins
import collections
import functools
import opcode
import os
import sys
import types
import weakref

from . import _adapters, _library_caches, _opcodes, _shell, _signals
from ._adapters.pytorch_settings import version as torch_version
from ._install_folders import install_folders
from ._native import VramscopeError
from ._typing import Any
from ._where import main_thread_id

# For how long a search may hold the GIL. It covers tens of millions of objects.
_DEFAULT_SECONDS = 10.0

# A holder's id and name.
Identity = tuple[str, str]
_TRACEBACK = ("traceback", "last traceback")
_EARLIER_OUTPUT = ("out:_", "_ (an earlier output)")
LAST_ERROR = ("last_exc", "last_type", "last_value", "last_traceback")
UNDERSCORES = ("_", "__", "___")

TYPES = types.SimpleNamespace(
    function=types.FunctionType,
    code=types.CodeType,
    method=types.MethodType,
    cell=types.CellType,
    frame=types.FrameType,
    traceback=types.TracebackType,
    member=types.MemberDescriptorType,
    local=_thread._local,
    weak_reference=weakref.ref,
    property=property,
    wrappers=[types.CellType, staticmethod, classmethod, property],
    generators=[
        (types.GeneratorType, "gi_frame"),
        (types.CoroutineType, "cr_frame"),
        (types.AsyncGeneratorType, "ag_frame"),
    ],
)
# Besides the standard library: modules that keep a thread in most programs, and use no tensor that is on a GPU.
_UNRELATED_MODULES = [
    *("IPython", "ipykernel", "jupyter_client", "tornado", "traitlets", "zmq", "anyio", "prompt_toolkit"),
    *("debugpy", "pydevd", "_pydevd_bundle", "_pydev_bundle", "tqdm", "rich", "vramscope"),
    *("wandb", "sentry_sdk", "tensorboard", "tensorboardX"),
    *("torch.utils.data._utils.pin_memory", "torch._inductor.compile_worker"),
]


class SearchContext:
    """`exit_function` is the probe's own, by which the search knows the table of `atexit`."""

    def __init__(self, exit_function: object) -> None:
        shell = _shell.current()
        self.modules = sys.modules
        self.variables: dict[str, Any] = shell.user_ns if shell else vars(sys.modules["__main__"])
        self.namespaces: list[tuple[dict[Any, Any], object, Identity]] = []
        self.claims: dict[tuple[int, int], Identity] = {}
        self.handlers = [
            ((f"signal:{name}", f"{name} handler"), handler) for name, handler in _signals.handlers().items()
        ]
        insides = _adapters.insides()
        self.resources = [((one.id, one.name), one.classes, one.names) for one in insides]
        self.native_objects = [((one.id, one.name), kept) for one in insides for kept in one.objects]
        self.caches = _library_caches.found()
        self.exit_functions = (exit_function, atexit._ncallbacks)
        self.threads: dict[int, Identity] = {}
        self.torch = _adapters.searchable_torch()
        self.torch_block_bytes = _adapters.torch_block_bytes()
        self.torch_keeps_storages = self.torch is not None and torch_version(self.torch) >= (2, 2)
        self.ndarray = getattr(_adapters.base.imported("numpy"), "ndarray", None)
        self.array_types = _adapters.array_types()
        self.types = types.SimpleNamespace(**vars(TYPES), **_container_types(), queues=_queue_types())
        self.opcodes = _opcodes.kinds()
        self.plain_getter = (lambda self: self.attribute).__code__.co_code
        self.model_types = _model_types(self.torch)
        self.task_types = _task_types()
        self.standard_modules = set(sys.stdlib_module_names)
        self.install_folders = install_folders()
        self.is_launched = shell is None and _is_launched(self.install_folders)
        self.unrelated_modules = _UNRELATED_MODULES
        # Before 3.11, a frame may point at the prefix of the instruction that it runs.
        self.stores = [opcode.opmap[name] for name in ("STORE_ATTR", "DELETE_ATTR", "EXTENDED_ARG")]
        self.seconds = _seconds()
        self.claim(vars(sys), dict.fromkeys(LAST_ERROR, _TRACEBACK))
        # The plain interpreter keeps its last result there.
        if "ps1" in vars(sys):
            self.claim(vars(builtins), {"_": _EARLIER_OUTPUT})
        self.add_threads()
        if shell:
            self.add_shell(shell)
            self.add_outputs(shell)

    def claim(self, namespace: dict[Any, Any], holders: dict[Any, Identity]) -> None:
        self.claims.update({(id(namespace), id(key)): holders[key] for key in list(namespace) if key in holders})

    def add_namespace(self, namespace: dict[Any, Any], owner: object, prefix: str, kind: str = "shell") -> None:
        self.namespaces.append((namespace, owner, (f"{kind}:{prefix}", prefix)))

    def add_threads(self) -> None:
        active: dict[int, object] = getattr(sys.modules.get("threading"), "_active", {})
        for ident, thread in list(active.items()):
            name = object.__getattribute__(thread, "_name")
            self.threads[ident] = (f"thread:{name}", f"thread {name}")
        self.threads[main_thread_id()] = ("thread:main", "main thread")
        self.add_namespace(active, None, "thread ", "thread")
        self.claim(active, self.threads)

    def add_shell(self, shell: Any) -> None:
        self.add_namespace(vars(shell), shell, "get_ipython().")
        self.add_namespace(shell.user_ns_hidden, None, "get_ipython().user_ns_hidden.")
        for name in ("displayhook", "InteractiveTB", "last_execution_result"):
            if (part := getattr(shell, name, None)) is not None:
                self.add_namespace(vars(part), part, f"get_ipython().{name}.")
        self.claim(vars(shell.InteractiveTB), dict.fromkeys(("tb", "pdb"), _TRACEBACK))
        if (result := shell.last_execution_result) is not None:
            self.claim(vars(result), dict.fromkeys(("error_in_exec", "error_before_exec"), _TRACEBACK))
        # %run keeps each script's module, so its variables are bound twice. So are those of start-up files.
        copies = [shell.user_ns_hidden]
        for path, module in list(getattr(shell, "_main_mod_cache", {}).items()):
            self.add_namespace(vars(module), module, f"%run {os.path.basename(path)}: ", "global")
            copies.append(vars(module))
        for copy in copies:
            same = [name for name, value in list(copy.items()) if self.variables.get(name, copy) is value]
            self.claim(copy, {name: (f"var:{name}", name) for name in same})

    def add_outputs(self, shell: Any) -> None:
        hook, hidden, outputs = vars(shell.displayhook), shell.user_ns_hidden, self.variables.get("_oh", {})
        shown = {number: _output(number) for number in list(outputs)}
        self.add_namespace(outputs, None, "Out.")
        self.claim(outputs, shown)
        # The display hook's values outlive `Out` when the cache is off or was flushed.
        last = _EARLIER_OUTPUT
        by_value = {id(hook.get(name)): last for name in UNDERSCORES}
        by_value |= {id(outputs.get(number)): identity for number, identity in shown.items()}
        numbered = {name: _output(name[1:]) for name in list(hidden) if name[:1] == "_" and name[1:].isdigit()}
        for namespace in (hook, hidden):
            self.claim(
                namespace, numbered | {name: by_value.get(id(namespace.get(name)), last) for name in UNDERSCORES}
            )
        # The user may have taken one of these names for a variable, as in `_, labels = batch`.
        ours = numbered | {name: by_value[key] for name in UNDERSCORES if (key := id(hidden.get(name))) in by_value}
        self.claim(self.variables, {name: ours[name] for name in ours if self.variables.get(name) is hidden.get(name)})
        if (result := shell.last_execution_result) is not None:
            self.claim(vars(result), {"result": by_value.get(id(result.result), last)})


def _container_types() -> dict[str, object]:
    """The program's own, which are not the probe's if the program imported their modules after `attach`."""
    containers = _adapters.base.imported("_collections") or collections
    return {
        "cache": (_adapters.base.imported("_functools") or functools)._lru_cache_wrapper,
        "deque": containers.deque,
        "mappings": [dict, containers.OrderedDict, containers.defaultdict],
    }


def _model_types(torch: Any) -> types.SimpleNamespace | None:
    if (nn := getattr(torch, "nn", None)) is None:
        return None
    return types.SimpleNamespace(
        module=nn.Module,
        parameter=nn.Parameter,
        optimizer=getattr(_adapters.base.imported("torch.optim"), "Optimizer", None),
        sequences=[nn.Sequential, nn.ModuleList, nn.ParameterList],
        mappings=[nn.ModuleDict, nn.ParameterDict],
    )


def _queue_types() -> list[type]:
    names = [("queue", "Queue"), ("queue", "SimpleQueue"), ("asyncio.queues", "Queue")]
    return [kind for module, name in names if (kind := getattr(sys.modules.get(module), "__dict__", {}).get(name))]


def _task_types() -> list[type]:
    """The one in C, and the one in Python, which nest_asyncio uses."""
    tasks = getattr(sys.modules.get("asyncio.tasks"), "__dict__", {})
    return [tasks[name] for name in ("_CTask", "_PyTask") if name in tasks]


def _is_launched(folders: list[str]) -> bool:
    """Whether `__main__` is a launcher such as uvicorn, so that the user's program is in a module."""
    script = getattr(sys.modules["__main__"], "__dict__", {}).get("__file__")
    if type(script) is not str:
        return False
    return not script.endswith(".py") or "-packages/" in script or script.startswith(tuple(folders))


def _output(number: object) -> Identity:
    return (f"out:{number}", f"Out[{number}]")


def _seconds() -> float:
    typed = os.environ.get("VRAMSCOPE_SEARCH_SECONDS") or _DEFAULT_SECONDS
    try:
        if 0 < float(typed) <= 3600:
            return float(typed)
    except ValueError:
        pass
    raise VramscopeError(f"VRAMSCOPE_SEARCH_SECONDS is {typed!r} in this process. Set it to a number up to 3600.")
