"""Walking and rewriting graphs, without recursion."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from dl2c.ir.node import Node, located


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Lists every node under `roots`, operands first.

    It lists a `stop` node but does not enter it.
    """
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, entered = stack.pop()
        if entered:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not (stop and stop(node)):
                stack += [(arg, False) for arg in node.args[::-1] if arg not in seen]
    return order


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node | None]) -> list[Node]:
    """Rebuilds the graph from the leaves up. `rule` sees each node with its new operands."""
    return _rebuild(roots, rule, {})


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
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
