"""Holds the statements of a loop kernel as a tree, tidies it, and prints it as Python."""

import ast
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias, TypeGuard

from dl2c.backend.layout import INDENT, WIDTH

SUM, PRODUCT, ALIAS = "{0} + {1}", "{0} * {1}", "{0}"
ELEMENT, SET_ELEMENT = "{0}[{1}]", "{0}[{1}] = {2}"
_RANGE = "simd.range({0})"


@dataclass(eq=False)
class Let:
    """Gives a name to a value. Operands are names or literals, which fill in the template."""

    name: str
    template: str
    operands: tuple[str, ...] = ()
    is_named: bool = False  # its name helps a reader, so it keeps a line of its own


@dataclass(eq=False)
class Store:
    """Changes the buffer or the total that is its first operand."""

    template: str
    operands: tuple[str, ...]


@dataclass(eq=False)
class Block:
    """A header and the statements under it. A loop has an `index`, and its count as its operand."""

    template: str
    operands: tuple[str, ...] = ()
    index: str = ""
    body: list["Statement"] = field(default_factory=list)


Statement: TypeAlias = Let | Store | Block


def loop(index: str, count: str) -> Block:
    return Block(_RANGE, (count,), index)


def is_loop(statement: Statement) -> TypeGuard[Block]:
    return isinstance(statement, Block) and statement.template == _RANGE


def without_dead_code(body: list[Statement], live: set[str]) -> list[Statement]:
    """Keeps what the `live` names depend on, and adds to them each name that it reads."""
    kept: list[Statement] = []
    for statement in reversed(body):
        match statement:
            case Let():
                is_live = statement.name in live
            case Store():
                is_live = statement.operands[0] in live
            case Block():
                statement.body = without_dead_code(statement.body, live)
                is_live = bool(statement.body)
        if is_live:
            live.update(statement.operands)
            kept.append(statement)
    return kept[::-1]


def merge_loops(body: list[Statement]) -> None:
    """Makes one loop of two whose indices serve only to compute one flat index."""
    uses = use_counts(body)
    for outer in statements_in(body):
        while isinstance(outer, Block) and outer.index:
            match outer.body:
                case [Let() as row, Block(body=[Let() as flat, *rest]) as inner] if (
                    (row.template, row.operands) == (PRODUCT, (outer.index, *inner.operands))
                    and (flat.template, flat.operands) == (SUM, (row.name, inner.index))
                    and uses[outer.index] == uses[row.name] == uses[inner.index] == 1
                ):
                    a, b = outer.operands[0], inner.operands[0]
                    count = str(int(a) * int(b)) if a.isdigit() and b.isdigit() else f"{a} * {b}"
                    outer.index, outer.operands, outer.body = flat.name, (count,), rest
                case _:
                    break


def reusable(body: list[Statement], kinds: Mapping[str, Hashable]) -> dict[str, str]:
    """Returns, for each buffer that can do so, an earlier one of its kind whose memory it takes."""
    spans: dict[str, tuple[int, int]] = {}  # the first and the last nest that uses it
    for place, nest in enumerate(_nests(body)):
        for name in use_counts([nest]):
            if name in kinds:
                spans[name] = spans.get(name, (place,))[0], place
                if isinstance(nest, Let):
                    nest.is_named = True  # inlined, it could be read after the buffer is reused
    taken: dict[str, str] = {}
    busy_until: dict[str, int] = {}
    for name, (first, last) in spans.items():
        free = (x for x, end in busy_until.items() if end < first and kinds[x] == kinds[name])
        if (owner := next(free, name)) != name:
            taken[name] = owner
        busy_until[owner] = last
    return taken


def lines(body: list[Statement]) -> list[str]:
    """Returns the Python text, with each value that is read only once inlined where it fits."""
    uses = use_counts(body)

    def written(body: list[Statement], depth: int) -> list[str]:
        found: dict[int, list[str]] = {}
        waiting: dict[str, tuple[int, str, bool]] = {}  # its place, its text, and if it is an atom
        margin = INDENT * depth
        for place, statement in enumerate(body):
            texts = list(statement.operands)
            for slot, name in enumerate(statement.operands):
                if name in waiting and _mentions(statement.template)[slot] == 1:
                    own, text, is_atom = waiting[name]
                    needs_brackets = not (is_atom or _stands_alone(statement.template, slot))
                    texts[slot] = f"({text})" if needs_brackets else text
                    if len(margin + statement.template.format(*texts)) < WIDTH - 16:
                        del found[own]
                    else:
                        texts[slot] = name
            text = statement.template.format(*texts)
            match statement:
                case Let():
                    found[place] = [f"{margin}{statement.name} = {text}"]
                    if uses[statement.name] == 1 and not statement.is_named:
                        waiting[statement.name] = place, text, _is_atom(statement.template)
                case Store():
                    found[place] = [margin + text]
                case Block():
                    header = f"for {statement.index} in {text}" if statement.index else text
                    found[place] = [f"{margin}{header}:", *written(statement.body, depth + 1)]
        return [line for own in found.values() for line in own]

    return written(body, 0)


def _nests(body: list[Statement]) -> Iterator[Statement]:
    """Yields, in order, the outermost statements that run once for a block of samples."""
    for statement in body:
        if isinstance(statement, Block) and not is_loop(statement):
            yield from _nests(statement.body)
        else:
            yield statement


def statements_in(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Block):
            yield from statements_in(statement.body)


def use_counts(body: list[Statement]) -> Counter[str]:
    """Returns how often each name is an operand in `body`."""
    return Counter(name for statement in statements_in(body) for name in statement.operands)


@cache
def _mentions(template: str) -> Counter[int]:
    return Counter(map(int, re.findall(r"{(\d+)}", template)))


@cache
def _is_atom(template: str) -> bool:
    """Whether the template is a call or a subscript, which needs no brackets as an operand."""
    expression = ast.parse(re.sub(r"{\d+}", "x", template), mode="eval").body
    return isinstance(expression, ast.Call | ast.Subscript)


@cache
def _stands_alone(template: str, slot: int) -> bool:
    """Whether operand `slot` is a whole argument, index or right side, and needs no brackets."""
    before, _, after = template.partition(f"{{{slot}}}")
    return before.endswith(("(", "[", ", ", " = ")) and after[:1] in ")],"
