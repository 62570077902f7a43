"""Checks faster code before it is trusted, by comparing its first result with the plain code's."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


class FallbackWarning(RuntimeWarning):
    """Faster code failed or gave a wrong result on this machine, so plain torch code runs."""


def difference(found: Any, expected: Any) -> str | None:
    """Describes how two tensors or collections differ, or returns None if only by rounding."""
    try:
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())
    return None


class FastPath:
    """What is known about one piece of faster code, such as a kernel or a captured graph.

    Run the code directly if its variant is in `trusted`. Otherwise call `attempt`. A variant is
    whatever makes it other code: a dtype, a device, or a choice of gradients.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.trusted: set[Hashable] = set()
        self.failure: str | None = None  # once set, only the plain code runs

    def attempt(
        self,
        variant: Hashable,
        fast: Callable[[], _T],
        plain: Callable[[], _T],
        *,
        required: bool,
        compare: Callable[[_T, _T], str | None] = difference,
    ) -> _T:
        """Runs both functions, and returns the result of `fast` only if it agrees with `plain`.

        Otherwise it returns the result of `plain`. That runs first, so it must not change the
        operands, and its errors reach the caller. `required` says that the user asked for the fast
        code by name, which makes a failure an error.
        """
        expected = plain()
        if self.failure and not required:
            return expected
        try:
            found = fast()
            problem = compare(found, expected)
        except (MemoryError, torch.OutOfMemoryError):
            if required:
                raise
            return expected  # it says nothing about the code, so a later call tries again
        except Exception as error:
            self.give_up(f"failed with {type(error).__name__}: {error}", required=required)
            return expected
        if problem:
            self.give_up(f"disagrees with the torch code: {problem}", required=required)
            return expected
        if not self.failure:
            self.trusted.add(variant)
        return found

    def give_up(self, reason: str, *, required: bool) -> None:
        """Stops all use of the code, with one warning, or raises if it is `required`."""
        message = f"{self.name} {reason.strip()}"
        if required:
            raise RuntimeError(f'{message}\nThe backend "auto" runs torch code in such a case.')
        is_first, self.failure = self.failure is None, self.failure or message
        self.trusted.clear()
        if is_first:
            warnings.warn(f"{message}\nTorch code runs in its place.", FallbackWarning, 2)
