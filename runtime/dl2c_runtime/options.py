"""Holds and checks the options of a constraint. docs/api.md explains each one."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Budget:
    steps: int = 10
    restarts: int = 1
    seed: int | None = None
    step_size: float | None = None
    until_violated: bool = False  # a sample's search ends at its first counterexample
    adaptive: bool = False  # as `until_violated`, but what a round finds sets the next one's size
    points: int | None = None  # the batch size of a rule that reads no input
    certify: float = 0.0  # the share of the loss that comes from a bound on the worst case
    timeout: float | None = None  # in seconds, of `prove` and `decode`
    progress: Callable[[int, int], None] | None = None  # gets the counts proved and refuted


def _whole(least: int) -> tuple[str, Callable[[Any], bool]]:
    wanted = f"an integer of at least {least}"
    return wanted, lambda x: isinstance(x, numbers.Integral) and int(x) >= least


def _real(wanted: str, is_right: Callable[[float], bool]) -> tuple[str, Callable[[Any], bool]]:
    return wanted, lambda x: isinstance(x, numbers.Real) and is_right(float(x))


_FLAG = "True or False", lambda x: isinstance(x, bool)
_VALUES = {
    "steps": _whole(0),
    "restarts": _whole(1),
    "seed": _whole(0),
    "step_size": _real("a positive number", lambda x: 0 < x < math.inf),
    "until_violated": _FLAG,
    "adaptive": _FLAG,
    "points": _whole(1),
    "certify": _real("a number from 0 to 1", lambda x: 0 <= x <= 1),
    "timeout": _real("a positive number", lambda x: x > 0),
    "progress": ("a function", callable),
}
_OPTIONAL = {option.name for option in fields(Budget) if option.default is None}


def check_option(name: str, value: Any) -> None:
    if name not in _VALUES:
        raise TypeError(f"there is no option {name}; there are {', '.join(_VALUES)}")
    wanted, is_right = _VALUES[name]
    if not (is_right(value) or (value is None and name in _OPTIONAL)):
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
