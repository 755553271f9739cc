"""Short reprs, so that a list of messages fits a notebook's cell. `str()` and `print()` still show everything."""

import reprlib
from dataclasses import fields
from typing import Any, TypeVar

Kind = TypeVar("Kind", bound=type)

_SHOWN = {
    "subtype",
    "content",
    "error",
    "result",
    "total_cost_usd",
    "event",
    "task_id",
    "status",
    "rate_limit_info",
    "parent_tool_use_id",
}


class _Brief(reprlib.Repr):
    def repr_instance(self, x: Any, level: int) -> str:
        if not hasattr(type(x), "__dataclass_fields__"):
            return super().repr_instance(x, level)
        whole = level < self.maxlevel  # A block shows all its fields; a message, those that tell it apart.
        values = ((field.name, getattr(x, field.name)) for field in fields(x) if whole or field.name in _SHOWN)
        shown = [f"{name}={self.repr1(value, level - 1)}" for name, value in values if value is not None]
        return f"{type(x).__name__}({', '.join(shown if whole else [*shown, '...'])})"


_BRIEF = _Brief()
_BRIEF.maxlevel, _BRIEF.maxlist, _BRIEF.maxdict, _BRIEF.maxstring = 4, 3, 3, 60


def brief(kind: Kind) -> Kind:
    kind.__str__, kind.__repr__ = kind.__repr__, lambda self: _BRIEF.repr(self)  # type: ignore[method-assign,assignment,misc]
    return kind
