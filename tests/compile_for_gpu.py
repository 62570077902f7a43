"""Compiles generated kernels for an H100. It needs no GPU, but a process with no interpreter."""

import inspect
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import mangle_type

import dl2c
import terms
from dl2c_runtime.stages import kernel, run, tiers
from helpers import EXAMPLES, identity, mlp
from truths import LOGICS

compiled = {}


def build(self, programs, arguments, device):
    """Stands in for a launch, so the signature is the one that the runtime would use."""
    parameters = inspect.signature(self.source).parameters.values()
    given = list(zip(parameters, arguments, strict=True))
    constants = {p.name: x for p, x in given if "constexpr" in str(p.annotation)}
    types = {p.name: "constexpr" if p.name in constants else mangle_type(x) for p, x in given}
    key = self.source, str(types), str(constants)
    if key not in compiled:
        source = triton.compiler.ASTSource(self.function, types, constants)
        compiled[key] = triton.compile(source, GPUTarget("cuda", 90, 32), kernel.OPTIONS)
        assert compiled[key].asm["cubin"]


def examples():
    x, y = torch.rand(2, 3, 32, 32), torch.tensor([0, 1])
    supervised = dl2c.load(EXAMPLES / "supervised.dl2", backend="triton")
    for name in supervised.__all__:
        getattr(supervised, name).options(steps=1)(N=mlp(3072, 10), x=x, x2=x, y=y, y2=1 - y)
    groups = dl2c.load(EXAMPLES / "groups.dl2", backend="triton").one_group
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        groups.value_and_grad(N=identity, x=torch.randn(2, 100, dtype=dtype))
    paths = dl2c.load(EXAMPLES / "shortest_paths.dl2", backend="triton").shortest_paths
    paths(D=mlp(16, 4), edge=torch.ones(2, 4, 4, dtype=torch.bool))


def logics():
    formula = "class(v) = k or not v.p[0] -> exists i in range(3) if i != k: class(v) != i, v <= 0"
    for logic in LOGICS:
        spec = f"input v: logits[3] input k: int constraint c: {formula}"
        c = dl2c.compile(spec, backend="triton", logic=logic).c
        c.value_and_grad(v=torch.randn(2, 3), k=torch.tensor([0, 1]))


def every_op():
    texts = list(terms.TERMS)
    data, shared = terms.inputs()
    for start in range(0, len(texts), 6):
        formula = ", ".join(f"{text} = 0.01" for text in texts[start : start + 6])
        spec = f"{terms.DECLARATIONS} constraint c: {formula}"
        dl2c.compile(spec, backend="triton").c.value_and_grad(**data, **shared)


if __name__ == "__main__":
    kernel.Kernel.launch = build
    tiers.check_triton_runs = lambda device: None
    run.disagreement = lambda *given: None
    {"examples": examples, "logics": logics, "every_op": every_op}[sys.argv[1]]()
    print(len(compiled))
