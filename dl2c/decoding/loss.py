"""The semantic loss of one rule. A generated module's `Count` step builds it on first use."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dl2c import compiler
from dl2c.decoding.label_problem import LabelProblem, Problems, of_samples
from dl2c.diagnostics import Source
from dl2c.ir import graph, ops
from dl2c.ir.node import Node
from dl2c.ir.rule import Rule
from dl2c_runtime import torch_internals
from dl2c_runtime.env import Env

_WORK = 3_000_000  # in the units of `diagram.py`


def build(source: Source, name: str, options: Mapping[str, Any]) -> "SemanticLoss":
    (rule,) = compiler.optimise(source, compiler.Settings(**{**options, "only": name})).rules
    return SemanticLoss(name, counted_in(rule))


def counted_in(rule: Rule) -> Node:
    return next(node for node in graph.walk([rule.body]) if node.op is ops.counted)


class SemanticLoss:
    def __init__(self, name: str, counted: Node) -> None:
        self._name, self.problems = name, Problems(counted, _WORK, decodes=False)

    def __call__(self, env: Env, operands: Sequence[Any]) -> Tensor:
        if torch_internals.is_transformed():
            raise RuntimeError(
                f"{self._name} uses `semantic`, which `torch.func` and forward-mode autograd "
                "cannot transform; use `backward` or `value_and_grad`"
            )
        scores = self.problems.scores(env, operands)
        losses, order = [], []
        for problem, samples in self.problems.groups(env, operands):
            if not problem.is_compiled:
                raise ValueError(
                    f"{self._name} is too large to count exactly, so it has no semantic loss. "
                    "Train with `using product` or `using s_product`, or split it into several "
                    "constraints under `semantic`; `decode` is still exact on the whole rule"
                )
            if samples is None:
                return _Counted.apply(scores, problem, operands, env.backend)
            own = of_samples(operands, self.problems.data, samples)
            losses.append(_Counted.apply(scores[samples], problem, own, env.backend))
            order += samples
        return torch.cat(losses)[torch.tensor(order, device=scores.device).argsort()]


class _Counted(torch.autograd.Function):
    """The gradient comes with the value, so the backward pass only scales it."""

    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, problem: LabelProblem, operands: Sequence[Any], backend: str
    ) -> Tensor:
        loss, gradient = problem.count(
            operands, scores.contiguous(), backend, ctx.needs_input_grad[0]
        )
        ctx.save_for_backward(gradient)
        return loss

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("the semantic loss has no second derivative; drop `create_graph`")
        return ctx.saved_tensors[0] * seed[:, None], None, None, None
