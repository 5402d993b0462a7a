"""The process in which replies are checked against JSON schemas. It is in this package so that it imports no torch."""

import json
from functools import lru_cache

import jsonschema
import referencing
from referencing.exceptions import Unresolvable

from .limited_process import serve


def fits(text: str, schema: str) -> bool | str:
    """Whether the text is JSON that fits the schema. If the schema cannot be used, it returns the reason."""
    try:
        return bool(_validator(schema).is_valid(json.loads(text, parse_constant=_refuse)))
    except Unresolvable as error:
        return f"{error.ref} is not inside it"
    except (ValueError, RecursionError, OverflowError):
        return False


@lru_cache(1024)
def _validator(text: str) -> jsonschema.protocols.Validator:
    schema = json.loads(text)
    # With the default registry, a `$ref` to a URL would be fetched.
    return jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


if __name__ == "__main__":
    serve(fits)
