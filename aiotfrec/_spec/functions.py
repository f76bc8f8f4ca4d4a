"""How the pipeline holds and calls the caller's functions: `filter`, `flat_map` and `transform`."""

import asyncio
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


class UserFunction:
    """Holds a function of the caller's. The `Stream` owns this, and the pipeline a `WeakFunction` of it.

    The function may be a method of whatever holds the stream. A strong reference from the pipeline's
    thread would then keep both alive for ever.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class WeakFunction:
    """Calls a `UserFunction` for as long as its stream lives."""

    def __init__(self, held: UserFunction) -> None:
        self._held = weakref.ref(held)
        self.is_async = is_async(held.function)
        self.takes_rng = _takes_rng(held.function)

    def __call__(self, argument: Any, seed: int | None = None) -> Any:
        """With a `seed`, the function gets a generator as `rng`."""
        if (held := self._held()) is None:
            raise RuntimeError("the stream is gone")
        if seed is None:
            return held.function(argument)
        return held.function(argument, rng=np.random.Generator(np.random.PCG64(seed)))


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _takes_rng(function: Callable[..., Any]) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("rng")
    except (TypeError, ValueError):  # Some built-ins have no signature.
        return False
    return parameter is not None and not (isinstance(function, partial) and "rng" in function.keywords)


def noted(error: BaseException, function: str, place: object) -> BaseException:
    """Return a function's error, with a note that says where it happened.

    One that would pass for the end of the stream, or for a cancellation of the caller, is wrapped.
    """
    if isinstance(error, StopIteration | StopAsyncIteration | asyncio.CancelledError):
        cause, error = error, RuntimeError(f"the {function} raised {type(error).__name__}")
        error.__cause__ = cause
    error.add_note(f"aiotfrec: the {function} raised this on {place}")
    return error
