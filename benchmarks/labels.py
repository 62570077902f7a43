"""The semantic loss and `decode` beside their peers, on batches of 128.

    pip install klaycircuits pysdd pytorch-crf
    python -m benchmarks.labels --clauses requirements.cnf

The clauses are ROAD-R's, in DIMACS form. Each peer's result is checked against dl2c's first.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor

import dl2c
from benchmarks.timing import DEVICE, Job, report

BATCH, TOKENS, PUZZLES = 128, 128, 16
Jobs = dict[str, dict[str, Job]]  # by title, and then by who runs; the peer comes first

CLAUSES = """
model N -> multilabel[{labels}]
input x: any
constraint rule using semantic: {clauses}
"""
BIO = """
model Tagger -> logits[T, {tags}]
input words: any
input token: bool[T]
def tag(t): class(Tagger(words)[t])
constraint rule using semantic:  # 0 is O, and type X has the tags 2 X + 1 and 2 X + 2
  forall t in range(T), X in range({types}) if token[t]:
    tag(t) = 2 * X + 2 -> t > 0 and (tag(t - 1) = 2 * X + 1 or tag(t - 1) = 2 * X + 2)
"""
ADDITION = """
input a, b: logits[{digits}, 10]
input total: int
const PLACES = {places}
constraint rule using semantic: sum(class(a) * PLACES) + sum(class(b) * PLACES) = total
"""
SUDOKU = """
model N -> logits[9, 9, 9]
input x: any
input given: int[9, 9]  # 0 where the cell is empty
def digit: class(N(x))
const BOXES = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
constraint rule:
  forall i in range(9), j in range(9) if given[i, j] > 0: digit[i, j] = given[i, j] - 1,
  forall i in range(9), d in range(9): count(digit[i] = d) = 1 and count(digit[:, i] = d) = 1,
  forall rows in BOXES, columns in BOXES, d in range(9): count(digit[rows][:, columns] = d) = 1
"""


def scores(*shape: int) -> Tensor:
    return torch.randn(*shape, device=DEVICE, requires_grad=True)


def with_gradient(loss: Callable[[], Tensor], *inputs: Tensor) -> Job:
    return lambda: torch.autograd.grad(loss().sum(), inputs)


def losses(
    name: str, peer: Callable[[], Tensor], own: Callable[[], Tensor], *inputs: Tensor
) -> dict[str, Job]:
    torch.testing.assert_close(own(), peer(), rtol=1e-3, atol=1e-3)
    return {name: with_gradient(peer, *inputs), "dl2c": with_gradient(own, *inputs)}


def clause_set(path: Path) -> Jobs:
    import klay
    from pysdd.sdd import SddManager

    lines = [line.split() for line in path.read_text().splitlines() if line[:1] not in "cp"]
    clauses = [[int(word) for word in line[:-1]] for line in lines]
    count = max(abs(literal) for clause in clauses for literal in clause)
    texts = [" or ".join(f"{'not ' * (n < 0)}N(x)[{abs(n) - 1}]" for n in own) for own in clauses]
    rule = dl2c.compile(CLAUSES.format(labels=count, clauses=",\n".join(texts))).rule
    _manager, sdd = SddManager.from_cnf_file(bytes(path), vtree_type=b"balanced")
    circuit = klay.Circuit()
    circuit.add_sdd(sdd)
    counting, best = (
        circuit.to_torch_module(semiring, compile=False).to(DEVICE) for semiring in ("log", "mpe")
    )
    x, logsigmoid = scores(BATCH, count), torch.nn.functional.logsigmoid

    def max_product() -> Tensor:
        """Its labels are the literals that have a gradient."""
        # The likelier side weighs 1, as does a label that a branch of the circuit leaves out.
        true, false = ((s * x.detach()).clamp(max=0).exp().requires_grad_() for s in (1, -1))
        slopes = torch.autograd.grad(best(true, false).sum(), [true, false])
        return torch.where(slopes[0] == slopes[1], x > 0, slopes[0] > slopes[1])

    def peer() -> Tensor:
        return -counting(logsigmoid(x), logsigmoid(-x)).flatten()

    assert torch.equal(max_product(), rule.decode(N=x).labels["N"])
    return {
        "Clauses: loss and gradient": losses("KLay", peer, lambda: rule(N=x).loss, x),
        "Clauses: decode": {"KLay": max_product, "dl2c": lambda: rule.decode(N=x)},
    }


def tagging(tags: int) -> Jobs:
    from torchcrf import CRF

    rule = dl2c.compile(BIO.format(tags=tags, types=tags // 2)).rule
    crf = CRF(tags, batch_first=True).to(DEVICE).requires_grad_(False)
    for weights in crf.parameters():
        weights.zero_()
    for inside in range(2, tags, 2):
        crf.start_transitions[inside] = crf.transitions[:, inside] = -1e4
        crf.transitions[inside - 1 : inside + 1, inside] = 0
    x = scores(BATCH, TOKENS, tags)
    lengths = torch.randint(TOKENS // 2, TOKENS + 1, (BATCH, 1), device=DEVICE)
    token = torch.arange(TOKENS, device=DEVICE) < lengths

    def peer() -> Tensor:
        return -crf._compute_normalizer(x.log_softmax(-1).transpose(0, 1), token.T)

    decoders: dict[str, Job] = {
        "pytorch-crf": lambda: crf.decode(x.detach(), token),
        "dl2c": lambda: rule.decode(Tagger=x, token=token),
    }
    found = rule.decode(Tagger=x, token=token).labels["Tagger"]
    assert found[token].tolist() == [tag for row in crf.decode(x.detach(), token) for tag in row]
    return {
        f"BIO with {tags} tags: loss and gradient": losses(
            "pytorch-crf", peer, lambda: rule(Tagger=x, token=token).loss, x
        ),
        f"BIO with {tags} tags: decode": decoders,
    }


def addition(digits: int) -> Jobs:
    places = [10**place for place in range(digits)]
    rule = dl2c.compile(ADDITION.format(digits=digits, places=places)).rule
    a, b = scores(BATCH, digits, 10), scores(BATCH, digits, 10)
    total = torch.randint(10**digits, (2, BATCH), device=DEVICE).sum(0)
    ten = torch.arange(10, device=DEVICE)
    sums = torch.nn.functional.one_hot((ten[:, None] + ten).flatten() + 1, 21).float()

    def recurrence() -> Tensor:
        """Over the carry. Column k + 1 of `pairs` is the probability that two digits add to k."""
        pairs = (a.softmax(-1)[..., None] * b.softmax(-1)[..., None, :]).flatten(2) @ sums
        wanted = total[:, None] // total.new_tensor(places) % 10
        steps = pairs.gather(2, wanted[..., None] + total.new_tensor([1, 11, 0, 10]))
        carry = torch.eye(2, device=DEVICE)[:1].expand(BATCH, 1, 2)
        for step in steps.view(BATCH, digits, 2, 2).unbind(1):
            carry = carry @ step
        return -carry[:, 0].gather(1, total[:, None] // 10**digits)[:, 0].log()

    jobs = losses("a recurrence", recurrence, lambda: rule(a=a, b=b, total=total).loss, a, b)
    return {f"The sum of two {digits}-digit numbers: loss and gradient": jobs}


def sudoku(givens: int = 30) -> Jobs:
    rule, nine = dl2c.compile(SUDOKU).rule, torch.arange(9)
    pattern = (nine[:, None] * 3 + nine[:, None] // 3 + nine) % 9
    solved = torch.stack([torch.randperm(9)[pattern] + 1 for _ in range(PUZZLES)])
    given = solved * (torch.rand(PUZZLES, 81).argsort() < givens).view(-1, 9, 9)
    x = torch.randn(PUZZLES, 9, 9, 9, dtype=torch.float64)
    cells = np.arange(729).reshape(9, 9, 9)
    boxes = cells.reshape(3, 3, 3, 3, 9).transpose(0, 2, 4, 1, 3)
    groups = np.stack(
        [g.ravel() for g in (cells, cells.transpose(0, 2, 1), cells.transpose(1, 2, 0), boxes)]
    )
    once = sparse.csr_array(
        (np.ones(groups.size), groups.ravel(), np.arange(0, groups.size + 1, 9))
    )

    def by_hand() -> Tensor:
        found = [
            optimize.milp(
                -own.numpy().ravel(),
                constraints=optimize.LinearConstraint(once, 1, 1),
                integrality=1,
                bounds=((clues[..., None] == nine + 1).numpy().ravel(), 1),
                options={"mip_rel_gap": 0},
            ).x
            for own, clues in zip(x, given, strict=True)
        ]
        return torch.tensor(np.stack(found)).view(x.shape).argmax(-1)

    assert torch.equal(rule.decode(N=x, given=given).labels["N"], by_hand())
    jobs: dict[str, Job] = {"milp": by_hand, "dl2c": lambda: rule.decode(N=x, given=given)}
    return {f"{PUZZLES} Sudokus with {givens} givens: decode": jobs}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.labels", description=__doc__)
    parser.add_argument(
        "--clauses", type=Path, help="a DIMACS file; without it, that work is left out"
    )
    parser.add_argument("--check", action="store_true", help="run each job once, and time nothing")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    works = [clause_set(arguments.clauses)] if arguments.clauses else []
    for work in [*works, tagging(9), tagging(23), addition(4), addition(15), sudoku()]:
        for title, jobs in work.items():
            if arguments.check:
                print(
                    title,
                    "runs for",
                    " and ".join(name for name, job in jobs.items() if job() is not None),
                )
            else:
                report(title, jobs, warm=1)


if __name__ == "__main__":
    main()
