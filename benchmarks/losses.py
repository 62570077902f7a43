"""Loss and gradient from a model's output, through autograd and through `value_and_grad`."""

import statistics
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from benchmarks.cases import CASES, Case, lipschitz
from benchmarks.timing import DEVICE, ON_GPU, RATIOS, Job, report
from dl2c_runtime.stages.stage import Stage

BATCHES = 128, 262_144 if ON_GPU else 50_000
PEER = "by hand, torch.compile" if ON_GPU else "by hand, eager"


def through_autograd(loss: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Job:
    def job() -> None:
        loss().sum().backward()
        for leaf in leaves:
            leaf.grad = None

    return job


def jobs(case: Case, with_all: bool = False) -> tuple[dict[str, Job], Stage]:
    """The jobs, and the stage that gives dl2c's loss."""
    leaves = [x.clone().requires_grad_() for x in case.outputs]
    bindings, rule, eager = case.bindings(*leaves), case.rule(), case.rule(backend="torch")
    with torch.no_grad():
        agree = torch.isclose(eager(**bindings).loss, case.by_hand(*leaves), rtol=1e-3, atol=1e-3)
    assert agree.float().mean() > 0.9
    losses = {
        "by hand, eager": lambda: case.by_hand(*leaves),
        "dl2c": lambda: rule(**bindings).loss,
    }
    if with_all or ON_GPU:
        torch.compiler.reset()
        compiled = torch.compile(case.by_hand, dynamic=False)
        losses["by hand, torch.compile"] = lambda: compiled(*leaves)
    found = {name: through_autograd(losses[name], leaves) for name in (PEER, *losses)}
    if with_all:
        found["dl2c, backend torch"] = through_autograd(lambda: eager(**bindings).loss, leaves)
        found["dl2c, value_and_grad"] = lambda: rule.value_and_grad(**bindings)
        found["copying the input"] = leaves[0].detach().clone
    return found, rule.plan.stages[-1]


def main() -> None:
    for batch in BATCHES:
        ratios = RATIOS[f"Loss and gradient, batch {batch:,}"] = {}
        for name, build in CASES.items():
            with DEVICE:
                case = build(batch)
            title = f"Loss and gradient: {name}, outputs {list(case.outputs[0].shape)}"
            found, stage = jobs(case, name == "groups")
            kernels = {job: stage for job in ("dl2c", "dl2c, value_and_grad") if job in found}
            ratios[name] = report(title, found, stages=kernels)["dl2c"]
        mean = statistics.geometric_mean(ratios.values())
        print(f"\nGeometric mean at batch {batch:,}: {mean:.2f}x")
        print(f"The worst is {min(ratios, key=ratios.__getitem__)}: {min(ratios.values()):.2f}x")
        with DEVICE:
            case = lipschitz(batch, is_called=True)
        report("Loss and gradient: lipschitz, through a model that costs nothing", jobs(case)[0])
