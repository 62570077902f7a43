"""Hundreds of clauses under each logic, written out and as a table, beside a matrix product."""

import random
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

import dl2c
from benchmarks.losses import through_autograd
from benchmarks.timing import DEVICE, RATIOS, report

LABELS, CLAUSES, BATCH = 41, 400, 128
LOGICS = ["dl2", "dl2(or = min)", "product", "s_product", "godel", "s_godel", "lukasiewicz", "qll"]
HEAD = f"model N -> multilabel[{LABELS}] input x: any"
TABLE = f"""{HEAD} param rows: int[C, 3]
constraint rules: forall (a, b, c) in rows: not N(x).p[a] or not N(x).p[b] or N(x).p[c]
"""
Clause = Sequence[int]  # a literal is its label, plus `LABELS` if it is negated


def mixed(count: int) -> list[Clause]:
    """Returns clauses of two to four literals with any signs."""
    rng = random.Random(0)
    chosen = (rng.sample(range(LABELS), rng.randint(2, 4)) for _ in range(count))
    return [[label + LABELS * rng.randrange(2) for label in labels] for labels in chosen]


def written_out(clauses: Sequence[Clause]) -> str:
    def literal(number: int) -> str:
        return f"{'not ' * (number >= LABELS)}N(x).p[{number % LABELS}]"

    return f"{HEAD} constraint rules: " + ",\n".join(" or ".join(map(literal, x)) for x in clauses)


def table(count: int) -> tuple[Tensor, list[Clause]]:
    """Returns the rows of `TABLE`, and the clauses that they stand for."""
    rows = torch.rand(count, LABELS).argsort(1)[:, :3].contiguous()
    return rows.to(DEVICE), (rows + torch.tensor([LABELS, LABELS, 0])).tolist()


def by_hand(logic: str, clauses: Sequence[Clause]) -> Callable[[Tensor], Tensor]:
    """A minimum is no matrix product, so those logics gather one column of literals at a time."""
    matrix = torch.zeros(2 * LABELS, len(clauses), device=DEVICE)
    for index, clause in enumerate(clauses):
        matrix[list(clause), index] = 1
    width = max(map(len, clauses))
    padded = [[*clause, *[clause[0]] * (width - len(clause))] for clause in clauses]
    places = torch.tensor(padded, device=DEVICE).T.flatten()

    def least(values: Tensor) -> Tensor:
        """With the batch last, a gather copies whole rows."""
        return values.T.contiguous().index_select(0, places).view(width, len(clauses), -1).amin(0)

    def loss(logits: Tensor) -> Tensor:
        against = torch.cat([-logits, logits], 1)  # the logit that each literal is false
        if logic.endswith("product"):
            return -(-(logsigmoid(against) @ matrix).expm1()).log().sum(1)
        falsity = against.sigmoid()
        if logic == "lukasiewicz":
            return (1 - (1 - falsity) @ matrix).relu().sum(1)
        if logic.endswith("godel"):
            return least(falsity).amax(0)
        if logic == "qll":
            return ((-5 * (falsity - 0.5)).exp() @ matrix).reciprocal().sum(1).log() / 5
        hinge = (falsity - 0.5).relu()
        return (
            ((hinge + 1e-9).log() @ matrix).exp().sum(1) if logic == "dl2" else least(hinge).sum(0)
        )

    return loss


def ratio(title: str, logic: str, text: str, clauses: Sequence[Clause], **params: Tensor) -> float:
    logits = (torch.randn(BATCH, LABELS, device=DEVICE) * 2).requires_grad_()
    rule, peer = dl2c.compile(text, logic=logic).rules, by_hand(logic, clauses)
    torch.testing.assert_close(rule(N=logits, **params).loss, peer(logits), rtol=1e-3, atol=1e-3)
    jobs = {
        "by hand": through_autograd(lambda: peer(logits), [logits]),
        "dl2c": through_autograd(lambda: rule(N=logits, **params).loss, [logits]),
    }
    return report(title, jobs, 5, stages={"dl2c": rule.plan.stages[-1]})["dl2c"]


def main() -> None:
    clauses, (rows, tabled) = mixed(CLAUSES), table(CLAUSES)
    forms = {
        "written out": (written_out(clauses), clauses, {}),
        "as a table": (TABLE, tabled, {"rows": rows}),
    }
    for form, (text, own, params) in forms.items():
        ratios = RATIOS[f"{CLAUSES} clauses, {form}"] = {
            logic: ratio(f"{CLAUSES} clauses {form}, under {logic}", logic, text, own, **params)
            for logic in LOGICS
        }
        print(f"\nClauses {form}: {min(ratios.values()):.2f}x to {max(ratios.values()):.2f}x")
