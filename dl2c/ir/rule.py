"""A constraint, a query or an `augment` as passes see it: a graph, under a header."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

from dl2c.diagnostics import Source, Span
from dl2c.ir import ops
from dl2c.ir.node import Node
from dl2c.ir.record_types import RecordType
from dl2c.ir.sizes import Size
from dl2c.ir.types import Type

# The local that says how far a margin's slope spreads from the worst conjunct to the others.
SOFTNESS = "#softness"
# The local that says how far inside each inequality a query aims.
SLACK = "#slack"


@dataclass(frozen=True)
class _Holder:
    """A part of a rule whose nodes passes rewrite."""


@dataclass(frozen=True)
class Declaration:
    """A model, an input or a param, which the caller binds."""

    name: str
    role: str  # model, input or param
    kind: str  # real, prob, logits, logprob, multilabel, int, bool or any
    type: Type
    span: Span
    default: Any = None
    record: RecordType | None = None  # its kind is then real


@dataclass(frozen=True)
class Limit(_Holder):
    """A restriction inside a variable's box. `kind` names a file in the runtime's `regions/`."""

    kind: str
    names: tuple[str, ...]
    parts: tuple[Node, ...]  # one for each name; elements are in the variable's flattened order
    settings: tuple[tuple[str, int], ...] = ()

    def __getitem__(self, name: str) -> Node:
        return self.parts[self.names.index(name)]


@dataclass(frozen=True)
class SearchedVariable(_Holder):
    """A searched variable. Its region may depend on the variables before it."""

    name: str
    node: Node
    lower: Node | None = None
    upper: Node | None = None
    limits: tuple[Limit, ...] = ()
    start: Node | None = None  # in a query; minus infinity where no start is given
    kind: str = "real"  # or int or bool

    @property
    def domain(self) -> dict[str, Node]:
        """Every node of its region and its start, each under a name of its own."""
        parts = {"lower": self.lower, "upper": self.upper, "start": self.start}
        for place, limit in enumerate(self.limits):
            parts |= {self.part_name(place, name): limit[name] for name in limit.names}
        return {name: node for name, node in parts.items() if node}

    def destinations(self, nodes: Sequence[Node]) -> list[tuple[str, int, int]]:
        """Returns the calls that get this variable unchanged.

        Each is the model's name, the argument's position, and the number of arguments.
        """

        def is_in(node: Node) -> bool:
            if node.op is ops.variable:
                return node["key"] == self.node["key"]
            if node.op is ops.concat:
                return any(map(is_in, node.args))
            # A part of it says nothing of the rest, unless computed elements complete it.
            is_completed = node.op is ops.take and node.args[0].op is ops.concat
            keeps = is_completed or node.op in (ops.view, ops.reshape, ops.expand, ops.cast)
            return keeps and is_in(node.args[0])

        calls = [node for node in nodes if node.op is ops.call]
        places = ((x["model"], i, len(x.args), arg) for x in calls for i, arg in enumerate(x.args))
        return sorted({(model, i, count) for model, i, count, arg in places if is_in(arg)})

    def part_name(self, place: int, name: str) -> str:
        """Returns the name in `domain` of a part of the limit at `place`."""
        return f"{self.limits[place].kind}{place or ''}.{name}"

    @property
    def inhabited_key(self) -> str:
        """The local that is true where the domain is not empty."""
        return f"{self.node['key']}.inhabited"


@dataclass(frozen=True)
class FixedVariable(_Holder):
    """A searched variable that an equality fixes."""

    name: str
    value: Node


@dataclass(frozen=True)
class SearchHeader(_Holder):
    """Variables that are searched together for a point that violates `goal`."""

    variables: tuple[SearchedVariable, ...]
    definitions: tuple[FixedVariable, ...]
    goal: Node  # a formula; after lowering, its margin, which is positive where it is violated
    open: Node | None = None  # false for samples on which the goal holds at every point
    # What a counterexample must meet besides its box; after lowering, positive where it does.
    condition: Node | None = None
    ranked: tuple[Node, ...] = ()  # the outputs whose elements are only compared with each other


@dataclass(frozen=True)
class LogicChoice:
    """A logic's name and options, as `using` or a setting gives them."""

    name: str
    options: tuple[tuple[str, str | float], ...] = ()
    span: Span | None = None

    def __str__(self) -> str:
        options = ", ".join(f"{name} = {value}" for name, value in self.options)
        return f"{self.name}({options})" if options else self.name


@dataclass(frozen=True)
class Part(_Holder):
    """One of a constraint's comma-separated rules. After lowering, its nodes are flags."""

    texts: tuple[str, ...]  # several if it is a vector of rules
    holds: Node
    fires: Node  # some antecedent holds; in a lowered query, by how much the rule fails


@dataclass(frozen=True)
class LayerAddend(_Holder):
    """What an `augment` adds to one layer."""

    target: Node
    addend: Node


class IndexUse(NamedTuple):
    """An input or a param that indexes an axis."""

    name: str
    length: Size
    from_end: bool  # negative values count from the end
    always: bool  # no guard or other branch can excuse a value that is out of range


@dataclass(frozen=True, kw_only=True)
class Rule(_Holder):
    """What every statement that gives an export has."""

    name: str
    span: Span
    body: Node  # a formula, until it is lowered
    integer_params: frozenset[str] = frozenset()
    least_sizes: tuple[tuple[Size, int], ...] = ()  # the least sizes that constant indices need
    index_inputs: tuple[IndexUse, ...] = ()

    @property
    def roots(self) -> list[Node]:
        return list(_nodes(self))

    def transform(self, function: Callable[[list[Node]], Sequence[Node]]) -> Self:
        """Returns the rule with all its roots, the header's too, replaced in one go."""
        return _replaced(self, iter(function(self.roots)))


@dataclass(frozen=True, kw_only=True)
class CheckedRule(Rule):
    """A rule that is true or false, and that a search may try to refute."""

    satisfied: Node | None = None  # set by lowering
    searches: tuple[SearchHeader, ...] = ()
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ConstraintRule(CheckedRule):
    """A `constraint` of the spec. After lowering, its body is its loss."""

    logic: LogicChoice | None = None
    kinds: Mapping[str, str] = field(default_factory=dict)  # of each model and input
    decodes: bool = False  # it is compiled for `decode`, and its loss is never run
    part_order: tuple[int, ...] = ()  # where each written rule is among the parts, if any has moved


@dataclass(frozen=True, kw_only=True)
class QueryRule(CheckedRule):
    """A `find` of the spec. Its body says that no point is an answer, so an answer refutes it."""

    names: tuple[str, ...]
    unknowns: tuple[Node, ...]
    starts: tuple[Node, ...] = ()  # equalities, until extraction moves them to their variables
    returned: tuple[Node, ...]
    declared: tuple[Declaration, ...] = ()  # from its bindings; these replace the spec's own


@dataclass(frozen=True, kw_only=True)
class AugmentRule(Rule):
    """An `augment` of the spec. Lowering turns its body into an addend for each layer."""

    strength: Node | None  # until lowering gives it edits
    edits: tuple[LayerAddend, ...] = ()


@dataclass(frozen=True)
class Spec:
    """A whole spec: its text, what a caller binds, and its rules."""

    source: Source
    declarations: Mapping[str, Declaration] = field(default_factory=dict)
    rules: tuple[Rule, ...] = ()
    has_late_query: bool = False  # it is compiled when its bindings give its types


def _nodes(item: Any) -> Iterator[Node]:
    if isinstance(item, Node):
        yield item
    elif isinstance(item, _Holder):
        for part in fields(item):
            yield from _nodes(getattr(item, part.name))
    elif type(item) is tuple:
        for element in item:
            yield from _nodes(element)


def _replaced(item: Any, nodes: Iterator[Node]) -> Any:
    if isinstance(item, Node):
        return next(nodes)
    if isinstance(item, _Holder):
        parts = {part.name: _replaced(getattr(item, part.name), nodes) for part in fields(item)}
        return replace(item, **parts)
    return tuple(_replaced(element, nodes) for element in item) if type(item) is tuple else item
