"""Hints about a custom tool. Importing this module loads pydantic."""

from typing import Any

import mcp_types
from pydantic.alias_generators import to_camel


class ToolAnnotations(mcp_types.ToolAnnotations, extra="allow"):
    """The `mcp` package's hints, in either spelling, and the length up to which a result reaches the model whole."""

    maxResultSizeChars: int | None = None

    def __init__(self, **hints: Any) -> None:
        known = (*mcp_types.ToolAnnotations.model_fields, "max_result_size_chars")
        respelled = {to_camel(name): hints.pop(name) for name in known if name in hints}
        super().__init__(**respelled | hints)
