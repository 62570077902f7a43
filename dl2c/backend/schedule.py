"""Decides which values a loop kernel keeps in buffers, and which of them share a nest of loops."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from dl2c.ir import ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.sizes import Shape

_CHEAP = (ops.add, ops.sub, ops.mul, ops.neg, ops.abs_, ops.where, ops.cast, ops.relu)
_CHEAP_FLAGS = (*ops.COMPARISONS.values(), ops.both, ops.either, ops.invert, ops.seldom)
_CACHED = 2**13  # elements of a buffer that stays in the cache


@dataclass
class Nest:
    """A nest of loops over `shape`, in which the `axes` that it reduces are innermost."""

    shape: Shape
    axes: tuple[int, ...] = ()
    members: list[Node] = field(default_factory=list)


def worth_keeping(nodes: Sequence[Node], results: Sequence[Node]) -> set[Node]:
    """Returns the reductions, and the values that would otherwise be computed more than once.

    A value that is far larger than the operands, such as one over all pairs of tokens, is computed
    again instead, so that memory grows only as the operands do.
    """
    counts = {node: sizes.count(node.shape) for node in nodes}
    depth: dict[Node, int] = {}  # of the cheap ops that recomputing it takes
    for node in nodes:
        own = [depth[x] for x in node.args if x in depth and counts[x] == counts[node]]
        cost = 1 if node.op in _CHEAP or node.op in _CHEAP_FLAGS else 9 * bool(node.op.triton)
        depth[node] = 0 if node.op.combine or ops.is_given(node) else cost + sum(own)
    given = (sizes.estimate(counts[node]) for node in nodes if ops.is_given(node) and node.batched)
    most = max(_CACHED, 8 * max(given, default=0))

    kept = set()
    # For each value, the nests that compute it: the value that each keeps, and its iterations.
    readers: defaultdict[Node, set[tuple[Node, sizes.Size]]] = defaultdict(set)
    for node in results:
        readers[node].add((node, counts[node]))
    for node in reversed(nodes):
        count, nests = counts[node], readers[node]
        is_small = sizes.estimate(count) <= most
        is_spread = any(
            not sizes.at_most(n, count) if is_small else sizes.estimate(n) > sizes.estimate(count)
            for _, n in nests
        )
        is_repeated = len(nests) > 1 and depth[node] > 2
        is_for_all = not node.batched and any(reader.batched for reader, _ in nests)
        pays = is_spread or count == 1 or (is_small and (is_repeated or is_for_all))
        if node.op.combine or node.op is ops.scatter_add:
            kept.add(node)
            nests = {(node, counts[node.args[0]])}
        elif node.op is ops.concat or (pays and (node.op.triton or node.op is ops.pad)):
            kept.add(node)
            nests = {(node, count)}
        for arg in node.args:
            readers[arg] |= {(node, counts[arg])} if node.op is ops.concat else nests
    return kept


def is_lazy(node: Node) -> bool:
    """Whether it is a `where` whose first branch is seldom taken, and costs more than a branch."""
    if node.op is not ops.where:
        return False
    flag, first, _ = node.args
    while flag.op in ops.VIEWS:
        flag = flag.args[0]
    return flag.op is ops.seldom and first.op in (ops.exp, ops.log)


def nests(nodes: Sequence[Node], kept: Collection[Node]) -> list[Nest]:
    """Returns nests for the kept ones among `nodes`, each after all that it reads.

    Values share a nest if they have one shape, and read each other only at the same position.
    """
    # The first wave of nests that can read a value: at its own position, and at any position.
    in_place: defaultdict[Node, int] = defaultdict(int)
    anywhere: defaultdict[Node, int] = defaultdict(int)
    waves: defaultdict[int, list[Node]] = defaultdict(list)
    for node in nodes:
        shape, is_elementwise = _iterated(node), bool(node.op.triton)
        is_single = sizes.count(node.shape) == 1 and is_elementwise
        aligned = node.args if is_elementwise else node.args[: _accumulates(node)]
        wave = in_place[node] = max(
            (
                in_place[x] if x in aligned and x.shape == shape and not is_single else anywhere[x]
                for x in node.args
            ),
            default=0,
        )
        anywhere[node] = max((anywhere[x] for x in node.args), default=0)
        if node in kept:
            waves[wave].append(node)
            anywhere[node] = wave + (not is_single)
            in_place[node] = wave + (_accumulates(node) or node.op is ops.concat)
    return [nest for wave in sorted(waves) for nest in _grouped(waves[wave])]


def _grouped(wave: Sequence[Node]) -> list[Nest]:
    """Sorts values that can be computed at the same time into nests, by their shapes."""
    singles: list[Nest] = []  # first, since any nest of the wave may read them
    by_shape: dict[object, list[Nest]] = {}
    for node in wave:
        shape, axes = _iterated(node), node["axes"] if node.op.combine else ()
        if sizes.count(shape) == 1 and node.op.triton:
            singles.append(Nest(shape, (), [node]))
            continue
        own = by_shape.setdefault(node if node.op is ops.concat else shape, [Nest(shape)])
        nest = next((x for x in own if not axes or x.axes in ((), axes)), None)
        if not nest:
            own.append(nest := Nest(shape))
        nest.axes = nest.axes or axes
        nest.members.append(node)
    return singles + [nest for own in by_shape.values() for nest in own]


def _accumulates(node: Node) -> bool:
    return bool(node.op.combine) or node.op is ops.scatter_add


def _iterated(node: Node) -> Shape:
    """Returns the shape that the loops which compute this node run over."""
    return node.args[0].shape if _accumulates(node) else node.shape
