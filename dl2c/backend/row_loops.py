"""Turns a loop kernel's long, simple loops so that a vector holds neighbours in one sample.

With samples in the lanes, each operand is first copied and transposed. For a sum over an image,
that takes longer than the sum. A loop that only walks along its buffers can read them in place.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from dl2c.backend import loop_ir
from dl2c.backend.loop_ir import ELEMENT, SET_ELEMENT, Block, Let, Statement, Store
from dl2c.backend.names import Namer

FEWEST_ELEMENTS = 128  # of a sample; for fewer, joining the lanes costs more than transposing
_UPDATE = "{0}[0] = "


def turn_loops(
    body: list[Statement], buffers: Collection[str], long: Collection[str], namer: Namer
) -> set[str]:
    """Rewrites the loops that can go along rows, and returns the buffers that they use.

    `body` runs for each block of samples. `long` has the batched `buffers` that are worth it.
    """
    walks = {x: _walked(x, buffers) for _, x in _outermost_loops(body)}
    turned = {x: own for x, own in walks.items() if own}
    uses = loop_ir.use_counts(body)
    while True:
        inside = loop_ir.use_counts(list(turned))
        in_rows = {name for name in long if inside[name] == uses[name] > 0}
        if all(own <= in_rows for own in turned.values()):
            break
        turned = {x: own for x, own in turned.items() if own <= in_rows}
    values = {x.name for x in loop_ir.statements_in(body) if isinstance(x, Let)}
    for around, loop in list(_outermost_loops(body)):
        if loop in turned:
            around[around.index(loop)] = _along_rows(loop, values, namer)
    return in_rows


def _outermost_loops(body: list[Statement]) -> Iterator[tuple[list[Statement], Block]]:
    for statement in body:
        if loop_ir.is_loop(statement):
            yield body, statement
        elif isinstance(statement, Block) and not statement.index:  # a gradient's `if`
            yield from _outermost_loops(statement.body)


def _walked(loop: Block, buffers: Collection[str]) -> set[str]:
    """Returns the buffers that the loop walks along, or none if it uses its index otherwise."""
    found = set()
    for statement in loop.body:
        if isinstance(statement, Block):
            return set()
        operands = statement.operands
        if statement.template in (ELEMENT, SET_ELEMENT) and operands[1] == loop.index:
            found.add(operands[0])
            operands = operands[2:]
        if any(name == loop.index or name in buffers for name in operands):
            return set()
    return found


def _along_rows(loop: Block, values: Collection[str], namer: Namer) -> Block:
    """Returns the loop inside a loop over samples, each with its own totals and values."""
    row, own = namer.numbered("row"), dict[str, str]()
    inner = {loop.index, *(x.name for x in loop.body if isinstance(x, Let))}
    updates = [x for x in loop.body if isinstance(x, Store) and x.template.startswith(_UPDATE)]
    totals = {x.operands[0] for x in updates}
    before: list[Statement] = []
    for name in loop_ir.use_counts(loop.body):
        if name in values and name not in inner:
            own[name] = namer.numbered("part" if name in totals else "own")
            method = "part" if name in totals else "own"
            before.append(Let(own[name], f"{row}.{method}({{0}})", (name,), is_named=True))
    body = [replace(x, operands=tuple(own.get(y, y) for y in x.operands)) for x in loop.body]
    after: list[Statement] = []
    for update in updates:
        total, other = update.operands[0], namer.numbered("other")
        join = Store(update.template, (own[total], other))
        after.append(Block(f"{row}.joining({{0}}, {{1}})", (total, own[total]), other, [join]))
    along = Block(f"{row}.range({{0}})", loop.operands, loop.index, body)
    return Block("simd.rows()", index=row, body=[*before, along, *after])
