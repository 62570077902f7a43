"""Walks parse trees. It locates each fault, goes on past it, and enforces the limits of size."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from lark import Tree

from dl2c.diagnostics import Fault
from dl2c.frontend.context import Context, Reported
from dl2c.frontend.parser import span_of
from dl2c.ir.node import located

MAX_DEPTH = 500
MAX_STEPS = 300_000

Item = TypeVar("Item")
Lowered = TypeVar("Lowered")


class TooLarge(Fault):
    """The spec is past a limit of size, so lowering stops and looks for no more faults."""


@contextmanager
def visiting(context: Context, tree: Tree) -> Iterator[None]:
    """Points the nodes and faults of the block at `tree`, and counts it against the limits."""
    statement, span = context.statement, span_of(tree)
    statement.depth += 1
    statement.steps += 1
    try:
        if statement.depth > MAX_DEPTH:
            raise TooLarge(f"this is nested more than {MAX_DEPTH} levels deep")
        if statement.steps > MAX_STEPS:
            raise TooLarge(
                f"with definitions inlined, this has more than {MAX_STEPS:,} parts",
                "use a quantifier or a tensor in place of repeated terms",
            )
        with located(span):
            yield
    except Fault as fault:
        fault.span = fault.span or span
        raise
    finally:
        statement.depth -= 1


def each(
    context: Context, lower: Callable[[Context, Item], Lowered], items: Sequence[Item]
) -> list[Lowered]:
    """Lowers every item, and goes on past a fault so that all faults get reported."""
    results = []
    for item in items:
        try:
            results.append(lower(context, item))
        except TooLarge:
            raise
        except Fault as fault:
            context.statement.diagnostics.append(fault.diagnostic)
        except Reported:
            pass
    if len(results) < len(items):
        raise Reported
    return results
