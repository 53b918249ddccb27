"""Keeps the time and the stack that a constraint takes to compile within bounds."""

import json
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

from glm_jax._src.core.errors import RequestError

# Each holds for one structured output, and for the enforced tools together.
MAX_BYTES = 512 << 10
MAX_JSON_OBJECTS = 5000
# Of one object. llguidance's time is quadratic in the optional ones.
MAX_PROPERTIES = 1000
MAX_GRAMMAR_BYTES = 64 << 10
# The conversion to Lark is quadratic, and runs in Python.
MAX_GBNF_RULES = 500

# llguidance follows references by recursion, at up to 8 KiB a level, and overflows a usual stack
# within 3,000 levels. This holds the deepest input that the limits above let through.
_STACK_BYTES = 512 << 20
_stack_size_lock = threading.Lock()

T = TypeVar("T")


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RequestError(f"too large to enforce: {count:,} {what}, and the limit is {limit:,}")


def require_size(text: str, what: str, limit: int = MAX_BYTES) -> None:
    try:
        require_at_most(len(text.encode()), limit, f"bytes in the {what}")
    except UnicodeEncodeError:
        raise RequestError(f"there is a lone surrogate in the {what}") from None


def dump(value: Any, what: str) -> str:
    """`value` as JSON, if it is within the limits."""
    objects: list[dict[str, Any]] = []

    def note(found: dict[str, Any]) -> dict[str, Any]:
        objects.append(found)
        return found

    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain_mapping)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the {what} cannot be written as JSON: {error}") from None
    require_size(text, what)
    try:
        json.loads(text, object_hook=note)
    except RecursionError:
        raise RequestError(f"there is too deep a nesting in the {what}") from None
    require_at_most(len(objects), MAX_JSON_OBJECTS, f"JSON objects in the {what}")
    for found in objects:
        if isinstance(properties := found.get("properties"), dict):
            require_at_most(len(properties), MAX_PROPERTIES, "properties in one object")
    return text


def on_deep_stack(function: Callable[[], T]) -> T:
    """Runs `function` on a new thread. Its stack is only reserved until it is used."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="grammar-compile").start()
        finally:
            threading.stack_size(usual)
    return future.result()


def _plain_mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)
