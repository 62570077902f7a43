"""Compiles generated kernels for an H100. It needs no GPU, but a process with no interpreter."""

import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import dl2c
import terms
from dl2c.backend import spread_text
from dl2c_runtime import torch_internals
from dl2c_runtime.stages import kernel, run, tiers
from helpers import EXAMPLES, identity, mlp, rule
from large_samples import LARGE_SAMPLES
from truths import LOGICS

H100 = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
)
compiled = {}


def build(self, grid, arguments, device):
    """Stands in for a launch. Triton specialises and compiles the kernel as it would for one."""
    built = self.function.run(*arguments, grid=grid, warmup=True, **kernel.OPTIONS)
    assert built.asm["cubin"] and built.metadata.shared <= 48 * 1024
    assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16
    compiled[built.hash] = built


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


def large_samples():
    """On meta tensors, a kernel gets the layout that it would get on a GPU."""
    for declaration, formula, shape in LARGE_SAMPLES:
        c = rule(declaration, formula, "triton")
        c.value_and_grad(v=torch.empty(shape, device="meta"))
    spread_text.LARGE = kernel.FEW_TRIPS = 0
    data, shared = terms.inputs()
    formula = "M[many] * x[many, None] = 0, max(S, axis=0) <= norm2(big), sum(x[mask]) = argmax(M)"
    rule(terms.DECLARATIONS, formula, "triton").value_and_grad(**data, **shared)
    assert all("spread" in built.name for built in compiled.values())


def launches():
    c, flat = rule("input v: real[T]", "v % 6.2831855 <= 1", "triton"), torch.rand(99)
    for start, batch, length in [(0, 16, 4), (1, 1, 1), (2, 3, 16), (4, 5, 7)]:
        c(v=flat[start : start + batch * length].view(batch, length))
    (built,) = compiled.values()  # for every size and address
    # A GPU's own remainder is a division and a product, which is far off for 1e9 % 6.2831855.
    assert "fmodf" in built.asm["ttir"] and not re.search(r"\bfrem\b", built.asm["llir"])


if __name__ == "__main__":
    triton.runtime.driver.set_active(H100)
    kernel.Kernel.launch = build
    tiers.check_triton_runs = lambda device: None
    torch_internals.are_plain = lambda tensors, device: all(x.numel() for x in tensors)
    run.disagreement = lambda *given: None  # nothing ran
    globals()[sys.argv[1]]()
    print(len(compiled))
