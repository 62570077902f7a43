"""Orders the nodes of a stage into the statements of a function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node, Op


@dataclass(frozen=True)
class Section:
    """Nodes that run only if a gradient in `wanted` is asked for, or always if it is empty."""

    wanted: tuple[int, ...]
    nodes: list[Node]


def body(roots: Sequence[Node]) -> list[Node]:
    """Returns the nodes that a stage computes or receives, operands first."""
    return graph.walk(roots, ops.is_given)


def size_names(nodes: Sequence[Node]) -> list[str]:
    """Returns the named sizes that these nodes need, in sorted order."""
    attributes = [node.attrs.get(name, 0) for node in nodes for name in ("start", "size")]
    return sorted(sizes.names([*attributes, *(size for node in nodes for size in node.shape)]))


def sections(results: Sequence[Node], gradients: Sequence[Node]) -> list[Section]:
    """Splits a function's nodes into sections. Each section comes after all that it reads."""
    always = body(results)
    seen = set(always)
    users: dict[Node, tuple[int, ...]] = {}
    for index, gradient in enumerate(gradients):
        for node in graph.walk([gradient], lambda node: node in seen or ops.is_given(node)):
            if node not in seen:
                users[node] = (*users.get(node, ()), index)
    groups: dict[tuple[int, ...], list[Node]] = {(index,): [] for index in range(len(gradients))}
    for node, wanted in users.items():
        groups.setdefault(wanted, []).append(node)
    ordered = sorted(groups, key=lambda wanted: (-len(wanted), wanted))
    return [Section((), always), *(Section(wanted, groups[wanted]) for wanted in ordered)]


def with_stores(
    sections: Sequence[Section], results: Mapping[str, Node], flags: Sequence[str]
) -> Iterator[tuple[Section, str, list[tuple[str, Node]]]]:
    """Yields each section of a kernel with its condition, if any, and the results that it stores.

    The last results are gradients, one for each flag.
    """
    stores = list(results.items())
    values, gradients = stores[: len(stores) - len(flags)], stores[len(stores) - len(flags) :]
    for section in sections:
        condition = " or ".join(flags[index] for index in section.wanted)
        own = [gradients[index] for index in section.wanted if len(section.wanted) == 1]
        yield section, condition, own if condition else values


def expanded(roots: Sequence[Node], is_native: Callable[[Op], object]) -> list[Node]:
    """Replaces each op that is not native with its expansion."""

    def expand(node: Node) -> Node | None:
        if node.op.expand is None or is_native(node.op):
            return None
        result = node.op.expand(*node.args, **node.attrs)
        return result.named(node.name) if node.name else result

    return graph.rewrite(roots, expand)


def detached_from_calls(roots: Sequence[Node], key: Callable[[Node], str]) -> list[Node]:
    """Replaces what other steps compute with locals, so that the stage stands alone."""
    roots = [root.with_args(root.args[:1]) if root.op is ops.top else root for root in roots]
    outputs = [node for node in body(roots) if node.op in ops.FROM_STEPS]
    return graph.substitute(roots, {x: ops.local(key=key(x), type=x.type) for x in outputs})
