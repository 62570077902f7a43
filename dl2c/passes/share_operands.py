"""Finds, with `sympy.cse`, the operands that long connectives share, as clauses of one set do.

Each connective then lists its shared operands first, in one order. Every logic folds a connective
from the left, so `cse` later merges the equal beginnings of those folds. Nesting the operands
would change the loss instead, since the `or` of `dl2` compresses each long product as a whole.
"""

from collections.abc import Sequence
from itertools import combinations

from dl2c.ir import graph, ops
from dl2c.ir.node import Node

# A shorter `or` has little to share, and `dl2` clamps its product after each factor.
_LEAST_OPERANDS = 5
# sympy's time grows with the square of a batch, so it gets small batches, and only so many.
_BATCH, _MOST_OPERANDS, _LONGEST = 64, 4096, 64

Operands = frozenset[int]  # by their numbers


def share_operands(roots: list[Node]) -> list[Node]:
    long = [node for node in graph.walk(roots) if _is_long(node)]
    if len(long) < 2:
        return roots
    numbers = graph.numbering(long)
    orders: dict[Node, list[int]] = {}
    for op in (ops.or_, ops.and_):
        sets = {x: frozenset(numbers[arg] for arg in x.args) for x in long if x.op is op}
        leading = _shared(list(dict.fromkeys(sets.values())))
        for node, operands in sets.items():
            if first := leading.get(operands):
                own = [numbers[arg] for arg in node.args]
                places = [own.index(number) for number in first]
                orders[node] = places + [i for i in range(len(own)) if i not in places]
    if not orders:
        return roots
    # The walk that `rewrite` makes meets the long connectives in the same order.
    pending = (orders.get(node) for node in long)

    def reorder(node: Node) -> Node | None:
        order = next(pending) if _is_long(node) else None
        return node.with_args([node.args[place] for place in order]) if order else None

    return graph.rewrite(roots, reorder)


def _is_long(node: Node) -> bool:
    return node.op in (ops.and_, ops.or_) and _LEAST_OPERANDS <= len(node.args) <= _LONGEST


def _shared(sets: Sequence[Operands]) -> dict[Operands, list[int]]:
    """Returns the operands with which each connective should begin, if it shares any."""
    leading: dict[Operands, list[int]] = {}
    budget = _MOST_OPERANDS
    for start in range(0, len(sets), _BATCH):
        pairs = combinations(sets[start : start + _BATCH], 2)
        batch = list(dict.fromkeys(x for a, b in pairs if len(a & b) > 1 for x in (a, b)))
        if (budget := budget - sum(map(len, batch))) < 0:
            break
        if batch:
            leading |= zip(batch, _beginnings(batch), strict=True)
    return leading


def _beginnings(batch: Sequence[Operands]) -> list[list[int]]:
    """Returns the operands of each set in an order that puts the shared ones first."""
    import sympy  # only here, since importing it takes as long as compiling a small spec

    symbols = {number: sympy.Symbol(f"n{number}") for number in sorted(set().union(*batch))}
    # sympy shares nothing between `Or`s, but it does between products.
    products = [sympy.Mul(*(symbols[number] for number in operands)) for operands in batch]
    definitions, reduced = sympy.cse(products, order="none")
    spelled = {symbol: [number] for number, symbol in symbols.items()}

    def spell(product: sympy.Expr) -> list[int]:
        factors = [spelled[factor] for factor in sympy.Mul.make_args(product)]
        return [n for factor in sorted(factors, key=lambda x: (-len(x), x)) for n in factor]

    for symbol, product in definitions:
        spelled[symbol] = spell(product)
    return [spell(product) for product in reduced]
