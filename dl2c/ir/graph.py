"""Walking and rewriting graphs, without recursion."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar

from dl2c.ir.node import Node, located

_Item = TypeVar("_Item", bound=Hashable)
_args_of = attrgetter("args")


def operands_first(
    roots: Iterable[_Item], operands: Callable[[_Item], Iterable[_Item]]
) -> list[_Item]:
    """Lists each item of an acyclic graph once, after its operands, going from left to right."""
    order: list[_Item] = []
    seen: set[_Item] = set()
    # Each item that has been entered, with its siblings that are still to come.
    entered: list[tuple[_Item, Iterator[_Item]]] = []
    siblings: Iterator[_Item] = iter(list(roots))
    while True:
        for item in siblings:
            if item not in seen:
                seen.add(item)
                entered.append((item, siblings))
                siblings = iter(operands(item))
                break
        else:
            if not entered:
                return order
            item, siblings = entered.pop()
            order.append(item)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Lists every node under `roots`, operands first. A `stop` node is listed but not entered."""
    if stop is None:
        return operands_first(roots, _args_of)
    return operands_first(roots, lambda node: () if stop(node) else node.args)


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node | None]) -> list[Node]:
    """Rebuilds the graph from the leaves up. `rule` sees each node with its new operands."""
    return _rebuild(roots, rule, {})


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Rebuilds the graph with these nodes replaced. It does not look inside a replacement."""
    return _rebuild(roots, lambda _: None, replacements)


def dependents(roots: Iterable[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """Returns the nodes under `roots` that are a source or are computed from one."""
    found: set[Node] = set()
    for node in walk(roots):
        if is_source(node) or not found.isdisjoint(node.args):
            found.add(node)
    return found


def label(node: Node) -> Hashable:
    """Returns what two nodes must share, besides their operands, to be equal."""
    return (node.op, *sorted(node.attrs.items())) if node.attrs else node.op


def numbering(roots: Iterable[Node]) -> dict[Node, int]:
    """Numbers the nodes from 1, so that equal nodes get equal numbers."""
    numbers: dict[Node, int] = {}
    known: dict[Hashable, int] = {}
    for node in walk(roots):
        key = label(node), tuple(numbers[arg] for arg in node.args)
        numbers[node] = known.setdefault(key, len(known) + 1)
    return numbers


def merged(roots: Sequence[Node]) -> list[Node]:
    """Merges equal nodes. The merged node has a name if any of them does."""
    numbers, chosen = numbering(roots), dict[int, Node]()
    named = {number: node for node, number in reversed(numbers.items()) if node.name}
    for first, number in numbers.items():
        if number not in chosen:
            node = named.get(number, first)
            args = tuple(chosen[numbers[arg]] for arg in node.args)
            chosen[number] = (
                Node(node.op, args, node.attrs, node.type, node.span, node.name)
                if args != node.args
                else node
            )
    return [chosen[numbers[root]] for root in roots]


def equal(a: Node, b: Node) -> bool:
    numbers = numbering([a, b])
    return numbers[a] == numbers[b]


def _rebuild(
    roots: Sequence[Node], rule: Callable[[Node], Node | None], given: Mapping[Node, Node]
) -> list[Node]:
    new = dict(given)
    for node in walk(roots, given.__contains__):
        if node not in given:
            with located(node.span):
                rebuilt = node.with_args([new[arg] for arg in node.args])
                new[node] = rule(rebuilt) or rebuilt
    return [new[root] for root in roots]
