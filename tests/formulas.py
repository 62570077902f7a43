"""Random formulas, each with its own evaluator in NumPy that shares no code with the compiler.

Terms use only operations that IEEE 754 rounds exactly, so both sides compute the same floats.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from hypothesis import strategies as st

DECLARATIONS = (
    "input a, b: real  input u, v: real[3]  input k: int  input m: bool[3]  param e = 0.5"
)
REALS = ("a", "b", "u", "v")
EXTREMES = [
    0.0,
    -0.0,
    0.5,
    1.0,
    -1.0,
    2.0,
    1e-45,
    -1e-45,
    1.4e-38,
    1.5e-38,
    1e-20,
    1e20,
    3e38,
    -3e38,
]
NOT_FINITE = [np.inf, -np.inf, np.nan]
F = np.float32


def inputs(seed, pool=None, batch=48):
    rng = np.random.default_rng(seed)

    def reals(*shape):
        ordinary = rng.integers(-8, 9, shape) / 4
        return (
            np.where(rng.random(shape) < 0.6, rng.choice(pool, shape), ordinary)
            if pool
            else ordinary
        )

    data = {name: reals(batch, *([3] if name in "uv" else [])).astype(F) for name in REALS}
    return data | {"k": rng.integers(0, 3, batch), "m": rng.random((batch, 3)) < 0.6}


def tensors(data):
    return {name: torch.tensor(value, requires_grad=name in REALS) for name, value in data.items()}


@dataclass
class Term:
    text: str
    value: Callable  # of the data, as [batch, 1] or [batch, 3]

    def __repr__(self):
        return self.text


@dataclass
class Verdict:
    true: np.ndarray
    false: np.ndarray
    loss: np.ndarray  # the paper's, in float64
    usual: np.ndarray  # every partial result is 0 or lies in [1e-6, 1e6]


@dataclass
class Formula:
    text: str
    judge: Callable  # (data, negated) -> Verdict

    def __repr__(self):
        return self.text

    def __call__(self, data):
        with np.errstate(all="ignore"):
            return self.judge(data, False)


def _verdict(true, false, loss, usual=True):
    return Verdict(true, false, loss, usual & ((loss == 0) | ((loss >= 1e-6) & (loss <= 1e6))))


def _join(parts, conjunction):
    def pair(p, q):
        usual = p.usual & q.usual
        if conjunction:
            return _verdict(p.true & q.true, p.false | q.false, p.loss + q.loss, usual)
        return _verdict(p.true | q.true, p.false & q.false, p.loss * q.loss, usual)

    return reduce(pair, parts)


def _crisp(flag):
    return _verdict(flag, ~flag, np.where(flag, 0.0, 1.0))


def _atom(x, relation, y, negated):
    if negated:
        relation = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "=": "!=", "!=": "="}[relation]
    if ">" in relation:
        x, y, relation = y, x, relation.replace(">", "<")
    known = ~(np.isnan(x) | np.isnan(y))
    holds = {"<": x < y, "<=": x <= y, "=": x == y, "!=": x != y}[relation]
    gap = x.astype(float) - y
    loss = {
        "<": np.maximum(gap, 0) + (x == y),
        "<=": np.maximum(gap, 0),
        "=": abs(gap),
        "!=": x == y,
    }
    return _verdict(known & holds, known & ~holds, loss[relation].astype(float))


def comparison(left, relation, right):
    def judge(data, negated):
        x, y = np.broadcast_arrays(left.value(data), right.value(data))
        flipped = negated != (relation == "!=")
        plain = "=" if relation == "!=" else relation
        return _join(
            [_atom(p, plain, q, flipped) for p, q in zip(x.T, y.T, strict=True)], not flipped
        )

    text = f"{left} {relation} {right}"
    is_tensor = re.search(r"(?<!max\()\b[uv]\b(?!\[)", text)
    return Formula(f"{'any' if relation == '!=' else 'all'}({text})" if is_tensor else text, judge)


def negation(p):
    return Formula(f"not ({p})", lambda data, negated: p.judge(data, not negated))


def connective(word, parts):
    def judge(data, negated):
        return _join([p.judge(data, negated) for p in parts], (word == "and") != negated)

    return Formula(f" {word} ".join(f"({p})" for p in parts), judge)


def implication(p, q):
    return Formula(f"({p}) -> ({q})", connective("or", [negation(p), q]).judge)


def equivalence(p, q):
    both = connective("and", [implication(p, q), implication(q, p)])
    return Formula(f"({p}) <-> ({q})", both.judge)


def quantified(word, guarded, relation, other, rest):
    def judge(data, negated):
        every, parts = (word == "forall") != negated, []
        for i in range(3):
            atom = comparison(Term("", lambda d, i=i: d["u"][:, i, None]), relation, other)
            p = connective("or", [atom, rest]).judge(data, negated)
            out = ~data["m"][:, i] if guarded else np.zeros(len(p.true), bool)
            true, false = np.where(out, every, p.true), np.where(out, not every, p.false)
            parts.append(
                Verdict(true, false, np.where(out, float(not every), p.loss), p.usual | out)
            )
        return _join(parts, every)

    guard = " if m[i]" if guarded else ""
    return Formula(f"{word} i in range(3){guard}: u[i] {relation} {other} or ({rest})", judge)


def has_class(name):
    def judge(data, negated):
        scores, label = data[name], data["k"][:, None]
        own = np.take_along_axis(scores, label, 1)[:, 0]
        rivals = [np.take_along_axis(scores, (label + step) % 3, 1)[:, 0] for step in (1, 2)]
        return _join([_atom(rival, "<", own, negated) for rival in rivals], not negated)

    return Formula(f"class({name}) = k", judge)


def linf_bound(term, bound):
    def judge(data, negated):
        size, limit = np.abs(term.value(data)), bound.value(data)[:, 0]
        whole = _atom(size.max(1), "<=", limit, negated)
        if negated:
            return whole
        each = _join([_atom(x, "<=", limit, False) for x in size.T], True)
        return Verdict(whole.true, whole.false, each.loss, each.usual)

    return Formula(f"normInf({term}) <= {bound}", judge)


def _column(name):
    return Term(name, lambda data: data[name].reshape(len(data[name]), -1))


def _literal(text, value):
    return Term(text, lambda data: np.full((len(data["a"]), 1), value, F))


def _binary(x, sign, y):
    function = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}[sign]
    return Term(f"({x} {sign} {y})", lambda data: function(x.value(data), y.value(data)))


def _unary(name, x):
    function = {"abs": np.abs, "-": np.negative, "relu": lambda t: np.maximum(t, F(0))}[name]
    return Term(f"{name}({x})", lambda data: function(x.value(data)))


def _terms(leaves, signs):
    # The sign of a zero is not part of the contract, so nothing divides by a computed one.
    divisors = st.sampled_from([_column("b"), _literal("3.0", 3)])

    def extend(inner):
        return (
            st.builds(_binary, inner, st.sampled_from(signs), inner | constants)
            | st.builds(_binary, inner, st.just("/"), divisors)
            | st.builds(_unary, st.sampled_from(["abs", "-", "relu"]), inner)
        )

    return st.recursive(st.sampled_from(leaves), extend, max_leaves=3)


constants = st.sampled_from(
    [_literal(str(value), value) for value in (0.0, 0.1, 1.0, 1.5e-38, 3e38)] + [_literal("e", 0.5)]
)
_SCALARS = [
    _column("a"),
    _column("b"),
    Term("v[1]", lambda data: data["v"][:, 1:2]),
    Term("u[k]", lambda data: np.take_along_axis(data["u"], data["k"][:, None], 1)),
    Term("max(v)", lambda data: data["v"].max(1, keepdims=True)),
]
_relations = st.sampled_from(["<", "<=", "=", "!=", ">=", ">"])


def _formulas(scalars, terms):
    atoms = st.one_of(
        st.builds(comparison, scalars, _relations, scalars | constants),
        st.builds(comparison, terms, _relations, terms | constants),
        st.builds(has_class, st.sampled_from(["u", "v"])),
        st.builds(linf_bound, st.sampled_from([_column("u"), _column("v")]), scalars | constants),
        st.just(Formula("k = 1", lambda data, negated: _crisp((data["k"] == 1) != negated))),
        st.just(Formula("m[0]", lambda data, negated: _crisp(data["m"][:, 0] != negated))),
    )

    def extend(inner):
        words, quantifiers = st.sampled_from(["and", "or"]), st.sampled_from(["forall", "exists"])
        return st.one_of(
            st.builds(negation, inner),
            st.builds(connective, words, st.lists(inner, min_size=2, max_size=3)),
            st.builds(connective, words, st.lists(atoms, min_size=5, max_size=6)),
            st.builds(implication, inner, inner),
            st.builds(equivalence, inner, inner),
            st.builds(quantified, quantifiers, st.booleans(), _relations, scalars, inner),
        )

    return extend(st.recursive(atoms, extend, max_leaves=3))


formulas = _formulas(
    _terms(_SCALARS, "+-*"), _terms([*_SCALARS, _column("u"), _column("v")], "+-*")
)
# Every term is an input, so the inputs' gradients are the gradients with respect to the terms.
plain_formulas = _formulas(st.sampled_from(_SCALARS), st.sampled_from([_column(n) for n in REALS]))
