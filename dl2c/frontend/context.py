"""Holds what the frontend knows at one point of a statement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from lark import Tree

from dl2c.diagnostics import Diagnostic, Fault
from dl2c.frontend.readings import Reader
from dl2c.frontend.values import Axis, Value, as_number, describe
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.record_types import RecordType
from dl2c.ir.rule import Declaration, IndexUse
from dl2c.ir.sizes import Shape, Size
from dl2c.ir.types import INT, REAL


@dataclass(frozen=True, eq=False)
class ModelSymbol:
    """A model, with the shapes of the layers, weights and results that it declares."""

    declaration: Declaration
    parts: Mapping[str, Mapping[str, Shape]]  # by layer, weight or attention, then by name
    bindings: Any = None  # in a query, the `Bindings` that give undeclared shapes
    declared: bool = True
    results: Mapping[str, tuple[str, Shape]] = field(default_factory=dict)  # if it has several


@dataclass(frozen=True, eq=False)
class Definition:
    """A `def`, or a constraint whose name is used as a formula."""

    name: str
    parameters: tuple[str, ...]
    body: Tree


@dataclass(frozen=True, eq=False)
class Argument:
    """An argument of a `def`. Its use decides whether it is lowered as a term or a formula."""

    tree: Tree
    names: Mapping[str, "Symbol"]
    inlining: tuple[Definition, ...]


Symbol: TypeAlias = Value | ModelSymbol | Definition | Argument | RecordType


class Reported(Exception):
    """Lowering cannot go on, because of a fault that is already on the list."""


class NeedsIntegers(Exception):
    """These params have no declared type, and turn out to be used as integers."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


@dataclass
class Statement:
    """What the frontend looks up and collects while it lowers one statement."""

    lookup: Callable[[str], Symbol | None]
    known_names: Callable[[], set[str]]
    choices: Mapping[str, list[Value]]  # the labels and categories, by their text
    constraints: Mapping[str, Definition]  # each serves where nothing else has its name
    diagnostics: list[Diagnostic]
    reader: Reader
    formula_as_term: Callable[["Context", Tree], Value]  # terms and formulas hold each other
    integer_params: frozenset[str] = frozenset()
    dialect: str | None = None
    bound: Sequence[str] | None = None  # in a query, the names that the caller bound
    unknowns: dict[str, Value] = field(default_factory=dict)  # a query's; definitions see them
    memo: dict[Any, Any] = field(default_factory=dict)
    least_sizes: dict[Size, int] = field(default_factory=dict)
    index_inputs: dict[IndexUse, None] = field(default_factory=dict)
    searched: dict[str, Value] = field(default_factory=dict)  # each variable, by its unique name
    listed: dict[Node, list[Tree]] = field(default_factory=dict)  # the operands of each comma
    measured: list[str] = field(default_factory=list)  # sizes that come from the data
    inlined: int = 0
    steps: int = 0
    depth: int = 0


@dataclass(frozen=True)
class Context:
    """The names and quantifier axes that are in scope at one node of the parse tree."""

    statement: Statement
    names: Mapping[str, Symbol] = field(default_factory=dict)
    axes: tuple[Axis, ...] = ()
    inlining: tuple[Definition, ...] = ()
    conditional: bool = False  # a guard or another branch may make a bad index harmless

    def lookup(self, name: str) -> Symbol | None:
        symbol = (
            self.names.get(name) or self.statement.unknowns.get(name) or self.statement.lookup(name)
        )
        if isinstance(symbol, Value) and _untyped_params(symbol.node, deep=False) & (
            self.statement.integer_params
        ):
            key = symbol.node["key"]
            return Value(ops.param(key=key, type=symbol.node.type._replace(dtype=INT)), weak=True)
        return symbol

    def bind(self, name: str, symbol: Symbol) -> "Context":
        return replace(self, names={**self.names, name: symbol})


def as_integer(value: Value, use: str) -> Value:
    """Returns the value as an integer. If it is none, the fault calls it `use`."""
    value = value.integer or value
    if value.dtype is REAL:
        prefer_integers(value)
        raise Fault(f"{use} must be an integer, but this is {describe(value)}")
    return as_number(value)


def prefer_integers(value: Value) -> None:
    """Raises `NeedsIntegers` if the value reads a param with no type, such as `param k = 3`."""
    if value.weak and (names := _untyped_params(value.node, deep=True)):
        raise NeedsIntegers(names)


def as_size(value: Value, use: str) -> Size:
    """Returns an integer that is known from the sizes alone. A fault calls it `use`."""
    if value.size is None:
        raise Fault(
            f"{use} must be an integer made of numbers, constants and sizes",
            "a param or an input cannot set a size; use a guard, as in `i in range(T) if i < n`",
        )
    return value.size


def as_axis(value: Value, rank: int) -> int:
    """Returns the axis that a constant names, counted from 0."""
    axis = as_size(value, "an axis")
    if not sizes.is_static(axis) or not -rank <= axis < rank:
        raise Fault(
            f"there is no axis {axis} in a term with {rank} {'axis' if rank == 1 else 'axes'}",
            "axes count within one sample; the batch axis is left out",
        )
    return axis % rank


def _untyped_params(node: Node, deep: bool) -> set[str]:
    nodes = graph.walk([node]) if deep else [node]
    return {x["key"] for x in nodes if x.op is ops.param and x.attrs.get("untyped")}
