"""What the probe uses of `typing`, without importing it.

`attach` loads the probe on a thread of its own. `dataclasses` takes `typing` from `sys.modules` without waiting for its
import to end, so the program would fail on a half-built module.
"""

from collections import namedtuple

__all__ = ["TYPE_CHECKING", "Any", "NamedTuple", "TypeVar"]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NamedTuple, TypeVar
else:
    Any, TypeVar = object, str

    class _NamedTupleType(type):
        def __new__(cls, name, bases, body):
            if not bases:
                return super().__new__(cls, name, bases, body)
            fields = list(body["__annotations__"])
            defaults = [body.pop(field) for field in fields if field in body]
            return type(name, (namedtuple(name, fields, defaults=defaults),), body | {"__slots__": ()})

    class NamedTuple(metaclass=_NamedTupleType):
        pass
