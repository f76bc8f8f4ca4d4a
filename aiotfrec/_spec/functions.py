"""How the pipeline calls the caller's functions: `filter`, `flat_map` and `transform`."""

import asyncio
import copy
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from .._shown import shown


class UserFunction:
    """A function of the caller's, and how to call it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Callable[..., Any] = partial(function)  # our own object, for `weakly` to refer to
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self.takes_rng = _takes_rng(function)

    def __call__(self, argument: Any, seed: int | None = None) -> Any:
        """With a `seed`, the function gets a generator as `rng`."""
        if seed is None:
            return self._function(argument)
        return self._function(argument, rng=np.random.Generator(np.random.PCG64(seed)))

    def weakly(self) -> Self:
        """Return a copy that can be called only while this object lives."""
        weak = copy.copy(self)
        weak._function = weakref.proxy(self._function)
        return weak


def checked_function(name: str, function: Any, may_be_async: bool = False) -> UserFunction | None:
    if function is None:
        return None
    if not callable(function) or ((checked := UserFunction(function)).is_async and not may_be_async):
        raise ValueError(
            f"{name} must be a {'' if may_be_async else 'plain '}function, not {shown(function)}"
        )
    return checked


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
