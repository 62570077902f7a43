"""Random rules, regions and models, with proofs beside a dense grid.

`python tests/proof_cases.py 500` runs more of them than the tests do.
"""

import random
import sys
from collections import Counter

import torch

import audit_cases
import dl2c
from dl2c.proving.attempt import Attempt


def bounds_alone(text, work=0.3, **bindings):
    """What the prover itself concludes, even for samples that a search would refute first."""
    rule = dl2c.compile(text).c
    env = rule.bound(bindings)
    env["#batch"] = env.batch
    dtypes = [x for search in rule.searches for x in search.precisions(env, rule.signature)]
    likes = {
        x.key: torch.zeros(env.batch, *x.sample_shape(env), dtype=dtype)
        for x, dtype in zip(rule.variables, dtypes, strict=True)
    }
    attempt = Attempt(rule.extension("proving").claims, env, likes)
    for seconds in attempt.work():
        if (work := work - seconds) < 0:
            break
    assert not any("raised" in reason for reason in attempt.reasons), attempt.reasons
    return attempt.proved


TERMS = [
    "z[0]",
    "z[1]",
    "x[0]",
    "x[1]",
    "z[0] * x[1]",
    "abs(z[1] - x[0])",
    "max(z)",
    "sin(3 * z[0])",
]
TERMS += ["0.0", "0.5", "floor(2 * z[1])", "x[k]", "z[k]", "k", "sum(z[z > x])", "count(z > 0)"]


def formula(rng, depth, terms=TERMS):
    if not depth:
        relation = rng.choice(["<", "<=", "<", "<=", ">", ">=", "!=", "="])
        return f"{rng.choice(terms)} {relation} {rng.choice(terms)}"
    i = f"i{depth}"
    a, b = (formula(rng, rng.randrange(depth), terms) for _ in range(2))
    guard, body = (
        formula(rng, d, [*terms, *[f"z[{i}]", f"x[{i}]", i] * 3]) for d in (0, depth - 1)
    )
    return rng.choice(
        [
            *(f"({a}) {word} ({b})" for word in ("and", "or", "or", "->", "<->", "xor")),
            f"not ({a})",
            *(f"{word} {i} in range(2) if {guard}: {body}" for word in ("forall", "exists")),
            f"exists {i} in range(2): {body}",
        ]
    )


def of_a_formula(seed):
    """Which samples are proved, and on which the formula fails at some point of a grid."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    text, x = formula(rng, 3), torch.randint(-6, 7, [24, 2], generator=generator) / 4
    axis = torch.linspace(-0.25, 0.25, 17)
    steps = torch.cartesian_prod(axis, axis, torch.arange(2.0))
    rows = x.repeat_interleave(len(steps), 0)
    z, k = rows + steps[:, :2].repeat(len(x), 1), steps[:, 2].long().repeat(len(x))
    plain = dl2c.compile(
        f"input x, z: real[2] input k: int constraint c: {text}", backend="torch"
    ).c
    fails = ~plain(x=rows, z=z, k=k).satisfied.expand(len(z)).view(len(x), -1).all(1)
    searched = f"forall z[2], int k[] in [0, 1]: z in [x - 0.25, x + 0.25] -> ({text})"
    return text, bounds_alone(f"input x: real[2] constraint c: {searched}", 0.1, x=x), fails


def of_an_audit_case(seed):
    case = audit_cases.draw(seed)
    proved = bounds_alone(case.text, 0.15, N=case.model, x=case.x, t=case.t)
    return case.kinds, proved, case.is_violated


if __name__ == "__main__":
    for draw in (of_a_formula, of_an_audit_case):
        counts = Counter()
        for seed in range(int(sys.argv[1])):
            name, proved, fails = draw(seed)
            assert not (proved & fails).any(), f"a false proof for seed {seed}: {name}"
            counts.update(
                failing=int(fails.sum()), holding=int((~fails).sum()), proved=int(proved.sum())
            )
        print(draw.__name__, dict(counts))
