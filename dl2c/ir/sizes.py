"""Axis lengths: integers, or expressions in sizes that change from call to call."""

import math
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, TypeAlias

Size: TypeAlias = Any  # int | sympy.Expr; sympy ships no types
Shape: TypeAlias = tuple[Size, ...]


def _sympy() -> Any:
    """Imports sympy on first use, since that is slow and most specs name no size."""
    import sympy

    return sympy


def symbol(name: str) -> Size:
    return _sympy().Symbol(name, integer=True, nonnegative=True)


def normal(size: Size) -> Size:
    """Returns the one spelling of `size`, so that equal sizes compare equal."""
    if isinstance(size, int):
        return size
    size = _sympy().expand(size)
    return int(size) if size.is_Integer else size


def is_static(size: Size) -> bool:
    return isinstance(size, int)


def is_clipped(size: Size) -> bool:
    """Whether the size has a `min` or a `max` in it, as the length of a slice may."""
    return not is_static(size) and size.has(_sympy().Max, _sympy().Min)


def count(shape: Iterable[Size]) -> Size:
    """Returns the number of elements in a shape."""
    return normal(math.prod(shape))


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if is_static(a) and is_static(b) else normal(_sympy().Max(a, b))


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if is_static(a) and is_static(b) else normal(_sympy().Min(a, b))


def steps_between(start: Size, stop: Size, step: int) -> Size:
    """Returns the length of `range(start, stop, step)`."""
    distance = normal(stop - start if step > 0 else start - stop)
    if not is_static(distance):
        shift, inner = distance.as_coeff_Add()
        if shift <= 0 and isinstance(inner, _sympy().Max):  # so x[1:][1:] has the size of x[2:]
            distance = larger(0, _sympy().Max(*(arg + shift for arg in inner.args)))
    return larger(0, normal((distance + abs(step) - 1) // abs(step)))


def quotient(a: Size, b: Size) -> Size | None:
    """Returns a / b, if that is plainly a whole number for every value of the sizes."""
    if b == 0 or (is_static(a) and is_static(b)):
        return a // b if b and a % b == 0 else None
    ratio = a / b
    return normal(ratio) if ratio.as_numer_denom()[1] == 1 else None


def at_most(a: Size, b: Size) -> bool:
    """Whether a <= b for every value of the sizes."""
    gap = normal(b - a)
    return gap >= 0 if is_static(gap) else bool(gap.is_nonnegative)


def typical(size: Size) -> tuple[int, str]:
    """Returns a key that sorts sizes by how large they tend to be."""
    return int(size.xreplace(dict.fromkeys(size.free_symbols, _sympy().Integer(30)))), str(size)


@lru_cache(maxsize=4096)
def estimate(size: Size) -> int:
    """Returns a guess at the size, for choices that change speed and never a result."""
    if is_static(size):
        return size
    return int(size.xreplace(dict.fromkeys(size.free_symbols, _sympy().Integer(100))))


def names(sizes: Iterable[Size]) -> set[str]:
    """Returns the named sizes that occur in any of these."""
    return {free.name for size in sizes if not is_static(size) for free in size.free_symbols}


def text(size: Size, rename: Callable[[str], str] = str, *, triton: bool = False) -> str:
    """Returns `size` as an expression that is safe to use as an operand."""
    if is_static(size) or size.is_Integer:
        return str(size)
    if size.is_Symbol:
        return rename(size.name)
    if isinstance(size, _sympy().floor):
        top, bottom = _sympy().fraction(_sympy().together(size.args[0]))
        return f"({text(top, rename, triton=triton)} // {text(bottom, rename, triton=triton)})"
    args = size.as_ordered_terms() if size.is_Add else size.args
    result, *rest = (text(arg, rename, triton=triton) for arg in args)
    if size.is_Pow:
        return f"({' * '.join([result] * int(size.exp))})"
    if size.is_Add or size.is_Mul:
        joined = (" + " if size.is_Add else " * ").join([result, *rest])
        return f"({joined.replace('+ -', '- ')})"
    function, sign = ("maximum", ">") if isinstance(size, _sympy().Max) else ("minimum", "<")
    for other in rest:
        python = f"({result} if {result} {sign} {other} else {other})"
        result = f"tl.{function}({result}, {other})" if triton else python
    return result


def show(shape: Shape) -> str:
    return f"[{', '.join(str(size).replace('Max', 'max').replace('Min', 'min') for size in shape)}]"
