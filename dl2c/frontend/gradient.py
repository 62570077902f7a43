"""Lowers the built-in function `grad`."""

import math
from dataclasses import replace

import numpy as np

from dl2c.diagnostics import Fault
from dl2c.frontend.values import (
    Value,
    as_real,
    before_moves,
    describe,
    joint_axes,
    joint_defined,
    unmasked,
)
from dl2c.ir import graph, ops, sizes
from dl2c.ir.node import Node
from dl2c.ir.total_derivative import total_derivative
from dl2c.ir.types import REAL

MAX_BINDINGS = 128  # of the quantifiers that the term varies with; each takes a backward pass


def grad(term: Value, variable: Value) -> Value:
    """Returns the gradient of a scalar term with respect to a variable, or to a part of one."""
    term, source = as_real(unmasked(term, "differentiated")), before_moves(variable.node)
    _check(term, variable, source)
    axes, counts = joint_axes([term, variable]), [axis.size for axis in term.axes]

    # Each sample has a gradient of its own, even where they all share the variable.
    own = ops.local(key=f"#{source['key']}", type=source.type._replace(batched=True))
    uses = [node for node in graph.walk([term.node]) if graph.label(node) == graph.label(source)]
    if not uses:
        name = source["key"].removesuffix("*")
        raise Fault(f"this term does not mention `{name}`", "write `grad(term, variable)`")
    scalar = ops.reshape(term.node, shape=tuple(counts))
    (scalar,) = graph.merged(graph.substitute([scalar], dict.fromkeys(uses, own)))

    def of_binding(binding: tuple[int, ...]) -> Node:
        seed = np.zeros(counts)
        seed[binding] = 1
        found = total_derivative(ops.constant(seed, REAL), scalar, own)
        whole = ops.broadcast_to(found or ops.constant(0, REAL), own.shape, batched=True)
        part = Value(_moved_alike(whole, variable.node), variable.axes).at(axes)
        for axis, index in zip(term.axes, binding, strict=True):
            if axis in variable.axes:
                part = ops.slice_(part, axis=axes.index(axis), start=index, count=1, step=1)
        return part

    def of_bindings(chosen: tuple[int, ...]) -> Node:
        if len(chosen) == len(counts):
            return of_binding(chosen)
        parts = [of_bindings((*chosen, index)) for index in range(counts[len(chosen)])]
        return ops.concat(*parts, axis=axes.index(term.axes[len(chosen)]))

    # Where the term is NaN, so is its gradient.
    unknown = ops.mul(ops.detach(Value(scalar, term.axes).at(axes, variable.rank)), 0)
    shape = (*(axis.size for axis in axes), *variable.shape)
    node = ops.broadcast_to(ops.add(of_bindings(()), unknown) if all(counts) else unknown, shape)
    (node,) = graph.substitute([node], {own: ops.broadcast_to(source, source.shape, batched=True)})
    result = Value(node, axes, defined=joint_defined([term, variable]))
    return replace(result, mask=variable.mask, record=variable.record and variable.record.of_slopes)


def _check(term: Value, variable: Value, source: Node) -> None:
    if sizes.count(term.shape) != 1:
        raise Fault(
            f"`grad` takes a scalar first, but this is {describe(term)}",
            "pick an element or add them up, as in `grad(N(x)[0], x)` or `grad(sum(N(x)), x)`",
        )
    if source.op not in (ops.input_, ops.variable, ops.param) or source.dtype is not REAL:
        raise Fault(
            "`grad` differentiates by a real input, param or searched variable, or a part of one",
            "write `grad(N(x), x)`, or `grad(N(x), x[0])` for one element",
        )
    counts = [axis.size for axis in term.axes]
    if not all(map(sizes.is_static, counts)) or math.prod(counts) > MAX_BINDINGS:
        raise Fault(
            "`grad` takes a backward pass for each binding of the quantifiers that its term "
            f"varies with, so there must be a fixed number of them, and at most {MAX_BINDINGS}",
            "if each binding has elements of its own, differentiate their sum once and index that; "
            "otherwise search the variable, as in `forall t[] in [0, 1]`",
        )


def _moved_alike(whole: Node, part: Node) -> Node:
    """Returns the elements of `whole` that `part` takes from its own source."""
    if part.op not in ops.MOVES:
        return whole
    attrs = {**part.attrs, "batched": True} if part.op is ops.expand else part.attrs
    return part.op(_moved_alike(whole, part.args[0]), *part.args[1:], **attrs)
