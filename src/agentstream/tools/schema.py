"""Checking values against a JSON Schema that somebody else wrote."""

import itertools
from collections.abc import Callable
from typing import Any

from agentstream.runtime.preload import imported
from agentstream.wire.json import Json

MAX_PROBLEMS = 5
MAX_PROBLEM_LENGTH = 300


async def validator(schema: Json) -> Callable[[Any], str | None]:
    """A function that says what is wrong with a value, if anything. ValueError if the schema itself is wrong."""
    await imported("jsonschema")
    import jsonschema
    import referencing
    import referencing.exceptions

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"{error.json_path}: {error.message}") from None
    # With an empty registry, a `$ref` to a URL is never fetched.
    checker = kind(schema, registry=referencing.Registry())

    def problems(value: Any) -> str | None:
        try:
            errors = list(itertools.islice(checker.iter_errors(value), MAX_PROBLEMS))
        except (referencing.exceptions.Unresolvable, RecursionError) as error:
            return f"the schema has a reference that cannot be followed: {error}"
        return "; ".join(f"{error.json_path}: {error.message[-MAX_PROBLEM_LENGTH:]}" for error in errors) or None

    return problems
