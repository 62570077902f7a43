"""Peak memory beside hand-written code, and what stays held after many calls."""

import torch

import dl2c
from benchmarks import adversary, losses, overlap
from benchmarks.cases import CASES
from benchmarks.timing import DEVICE, EXAMPLES, held_megabytes, last_tier, peak_megabytes


def peaks() -> None:
    print(f"\nPeak memory of one call, in MB\n  {'':<20}{'by hand':>10}{'dl2c':>10}")
    pairs = {}
    for name, build in CASES.items():
        with DEVICE:
            case = build(losses.BATCHES[1])
        jobs, stage = losses.jobs(case)
        last_tier(jobs["dl2c"], stage)
        pairs[name] = _peaks(jobs["by hand, eager"], jobs["dl2c"])
    jobs = adversary.attacks(adversary.case(adversary.paper_cnn(), [1, 28, 28], 0), 3)
    pairs["PGD on the CNN"] = _peaks(jobs["torchattacks"], jobs["dl2c"])
    for name, (theirs, ours) in pairs.items():
        print(f"  {name:<20}{theirs:>10.0f}{ours:>10.0f}")


def _peaks(*jobs: losses.Job) -> list[float]:
    for job in jobs:
        job()
    return [peak_megabytes(job) for job in jobs]


def drift() -> None:
    rule, model = dl2c.load(EXAMPLES / "digits.dl2").robust.options(steps=1), adversary.small_mlp()
    held, model = [], model.to(DEVICE)
    for call in range(1, 10_001):
        with DEVICE:
            size = 1 + call * 37 % 300
            rule(N=model, x=torch.rand(size, 64), y=torch.randint(10, [size])).loss.sum().backward()
        if call in (1_000, 10_000):
            held.append(held_megabytes())
    print(f"\nFrom call 1,000 to 10,000, over 300 batch sizes: {held[1] - held[0]:+.1f} MB")


def overlap_peak() -> None:
    with DEVICE:
        rule, given = overlap.case()
    job = losses.through_autograd(lambda: rule(**given).loss, [given["SRL"]])
    last_tier(job, rule.plan.stages[-1])
    print(f"\nThe overlap rule of srl.dl2: {peak_megabytes(job):.0f} MB")


def main() -> None:
    peaks()
    drift()
    overlap_peak()
