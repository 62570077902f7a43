"""Turns the rule of an `augment` into a term to add to each layer that it concludes about.

For `Z -> Y`, the pre-activation of neuron Y gains strength * d(Z), where d is the truth of Z in
Łukasiewicz logic. A negated neuron loses as much.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

from dl2c.diagnostics import Fault
from dl2c.ir import graph, logarithms, ops
from dl2c.ir.derivatives import gradients, summed_to
from dl2c.ir.node import Node, located
from dl2c.ir.rule import AugmentRule, LayerAddend
from dl2c.ir.sizes import Shape
from dl2c.ir.types import REAL
from dl2c.logics import Logic
from dl2c.lowering.degrees import Degrees, lower_nested
from dl2c.recursion import recursive

_NEURONS = (
    "conclude `class(v) = c`, `v.p[c]`, `sigmoid(v[k])` or `v[k] > 0`, where v is a model's "
    "logits, a layer or an attention; or `not` one of them; or several, joined by `and`"
)


@dataclass(frozen=True)
class _Premises:
    """What stands around a conclusion: the quantifiers' axes, antecedents and guards."""

    shape: Shape = ()
    given: tuple[Node, ...] = ()
    guards: tuple[Node, ...] = ()


def lower_augment(rule: AugmentRule, logic: Logic) -> AugmentRule:
    rule = rule.transform(lambda roots: graph.merged(lower_nested(roots, logic)))
    assert rule.strength
    degrees, pushes = Degrees(logic), dict[Node, list[Node]]()
    for literal, premises in _conclusions(rule.body, _Premises()):
        with located(literal.span):
            neurons, sign = _neurons(literal)
            target = _layer(neurons, literal)
            amount = ops.mul(_distance(premises, degrees), ops.mul(rule.strength, sign))
            # The transpose of picking the neurons puts each amount in its place.
            amount = summed_to(ops.broadcast_to(amount, premises.shape, batched=True), neurons)
            pushes.setdefault(target, []).extend(
                filter(None, gradients({neurons: amount}, [target]))
            )
    edits = tuple(LayerAddend(target, reduce(ops.add, parts)) for target, parts in pushes.items())
    _check_order(edits)
    return replace(rule, body=edits[0].addend, strength=None, edits=edits)


def _conclusions(formula: Node, premises: _Premises) -> Iterator[tuple[Node, _Premises]]:
    """Yields each literal that the formula concludes, with its premises."""
    pending = [(formula, premises)]
    while pending:
        node, premises = pending.pop()
        if node.op is ops.and_:
            pending += [(part, premises) for part in reversed(node.args)]
        elif node.op is ops.implies:
            pending.append((node.args[1], replace(premises, given=premises.given + node.args[:1])))
        elif node.op in (ops.all_, ops.known):
            shape, guards = (
                premises.shape + node.attrs.get("over", ()),
                premises.guards + node.args[1:],
            )
            pending.append((node.args[0], replace(premises, shape=shape, guards=guards)))
        else:
            yield node, premises


def _distance(premises: _Premises, degrees: Degrees) -> Node:
    """Returns d(Z), the truth of all the premises together."""

    def spread(x: Node) -> Node:
        return ops.restore_axes(x, range(x.rank, len(premises.shape)))

    falsities = [spread(degrees.of(formula)) for formula in premises.given]
    truth = ops.relu(reduce(ops.sub, falsities, ops.constant(1, REAL)))
    for guard in premises.guards:
        truth = ops.where(spread(guard), truth, 0)
    return truth


def _neurons(literal: Node) -> tuple[Node, Node | int]:
    """Returns the pre-activations that a literal is about, and which way it pushes them."""
    atom, sign = (literal.args[0], -1) if literal.op is ops.not_ else (literal, 1)
    if atom.op is ops.is_class and atom["kind"] in ("logits", "real"):
        axes = tuple(range(atom.rank))
        single = logarithms.by_rows(_single_logit, atom.args[0])
        if single.shape[-1] == 1:  # class 1 raises it, and class 0 lowers it
            label = ops.cast(ops.view(atom.args[1], axes=axes), dtype=REAL)
            return ops.view(single, axes=axes), ops.mul(ops.sub(ops.mul(label, 2), 1), sign)
        return ops.view(ops.pick(*atom.args), axes=axes), sign
    if atom.op is ops.likely and (inputs := _before_activation(atom.args[0])):
        return inputs, sign
    if atom.op is ops.compare and "<" in atom["relation"]:
        low, high = atom.args
        if (low.op is ops.const) != (high.op is ops.const):
            return (high, sign) if low.op is ops.const else (low, -sign)
    raise Fault(
        "an augmented rule must conclude that neurons are on or off", _NEURONS, literal.span
    )


def _single_logit(scores: Node) -> Node:
    """Undoes the constant score of class 0 that `class` puts in front of a single logit."""
    is_padded = scores.op is ops.concat and scores.shape[-1] == 2 == len(scores.args)
    is_padded = is_padded and not any(map(ops.is_given, graph.walk(scores.args[:1])))
    return scores.args[1] if is_padded else scores


@recursive
def _before_activation(p: Node) -> Node | None:
    """Returns the logits that these probabilities come from, if there are any."""
    if p.op in (ops.softmax, ops.sigmoid):
        return p.args[0]
    inner = _before_activation(p.args[0]) if p.op in ops.MOVES else None
    return inner and p.op(inner, *p.args[1:], **p.attrs)


def _layer(neurons: Node, literal: Node) -> Node:
    while neurons.op in ops.MOVES:
        neurons = neurons.args[0]
    if neurons.op is not ops.output:
        raise Fault(
            "this is computed from a layer, so no neuron stands for it", _NEURONS, literal.span
        )
    return neurons


def _check_order(edits: tuple[LayerAddend, ...]) -> None:
    """Checks what it can of the order of the layers. The runtime checks the rest on the model."""
    host = edits[0].target.args[0]
    for node in graph.walk(root for edit in edits for root in (edit.target, edit.addend)):
        if node.op is ops.call and node is not host and node["model"] == host["model"]:
            message = f"an `augment` acts within one pass, so it has one call of `{host['model']}`"
            raise Fault(message, "pass the same inputs in every call", node.span)
    if any(argument.op is not ops.input_ for argument in host.args):
        hint = "name the arguments of its `forward` as inputs, and pass those"
        raise Fault("the augmented model must be called on inputs alone", hint, host.span)
    for edit in edits:
        if edit.target.args[0] is not host:
            message = "one `augment` can change only one model"
            raise Fault(message, "write an `augment` for each", edit.target.span)
        for node in graph.walk([edit.addend]):
            is_own = node.op is ops.output and node.args[0] is host
            if is_own and ops.is_result(node) and not ops.is_result(edit.target):
                raise Fault(
                    f"this rule is cyclic: it changes `{edit.target['layer']}`, "
                    "which feeds the result that it reads",
                    "read an earlier layer or that layer itself, or state it as a `constraint`",
                    node.span,
                )
