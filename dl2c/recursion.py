"""Lets a recursive function go deeper than Python's recursion limit, without changing that limit.

The limit is a setting of the whole process, but each thread counts its own depth. So a call that
finds its stack filling up goes on in a new thread, and waits for it.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")

_MOST_THREADS = 100
_threads_waiting: ContextVar[int] = ContextVar("threads_waiting", default=0)


def recursive(function: Callable[_Arguments, _Returned]) -> Callable[_Arguments, _Returned]:
    """Marks a function whose depth of recursion a spec decides. It must not be a generator.

    It may run in another thread, so it sees context variables but no thread-local state. It must
    not take a lock that its caller holds, as a `cached_property` does in Python 3.11.
    """

    @wraps(function)
    def guarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Returned:
        if _has_stack_left():
            return function(*args, **kwargs)
        return _in_new_thread(lambda: function(*args, **kwargs))

    return guarded


def _has_stack_left() -> bool:
    try:
        # Calls that pass through C count towards the limit too, though they have no frame.
        sys._getframe(sys.getrecursionlimit() // 3)
    except ValueError:
        return True
    return False


def _in_new_thread(call: Callable[[], _Returned]) -> _Returned:
    from concurrent.futures import ThreadPoolExecutor  # few specs are deep enough to need it

    waiting, context = _threads_waiting.get(), copy_context()
    if waiting >= _MOST_THREADS:
        raise RecursionError("this rule is nested too deeply")
    context.run(_threads_waiting.set, waiting + 1)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(context.run, call).result()
