"""Cleaning up although Ctrl-C may come between any two statements, and come again.

A `finally` block or an `__exit__` can itself be cut short. So each clean-up is written to be called twice.
"""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def see_through(clean_up: Callable[[], object], patience: int = 3) -> None:
    """Call `clean_up` until it gets to its end, unless the user insists. An interrupt is raised later."""
    try:
        clean_up()
    except (KeyboardInterrupt, SystemExit):
        if patience:
            see_through(clean_up, patience - 1)
        raise


def with_clean_up(work: Callable[[], T], clean_up: Callable[[], object]) -> T:
    try:
        result = work()
        clean_up()
    except BaseException:
        see_through(clean_up)
        raise
    return result
