"""The private names of torch that the stages use still mean what the stages take them to mean."""

import re
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

from dl2c_runtime import torch_internals
from dl2c_runtime.stages import loops
from dl2c_runtime.stages.simd import machine
from helpers import rule


class Subclass(torch.Tensor):
    pass


def unusual_tensors():
    x = torch.tensor([[1.0], [-2.0]])
    return {
        "lazy zeros": torch._efficientzerotensor(2, 1),
        "a part of lazy zeros": torch._efficientzerotensor(3, 1)[1:],
        "a lazy negation": torch._neg_view(x),
        "a subclass": x.as_subclass(Subclass),
        "sparse": x.to_sparse(),
        "meta": x.to("meta"),
        "empty": x[:0],
    }


def test_only_one_file_of_the_stages_uses_private_names():
    files = Path(torch_internals.__file__).parent.rglob("*.py")
    private = re.compile(r"\b(torch|forward_ad)[.\w]*\._[A-Za-z]|\._is_")
    assert [path.name for path in files if private.search(path.read_text())] == ["internals.py"]


def test_plain_memory_is_told_from_the_rest():
    x = torch.ones(2, 3)
    assert all(map(torch_internals.is_plain, [x, x.T, x[1:], torch.nn.Parameter(x)]))
    assert [name for name, odd in unusual_tensors().items() if torch_internals.is_plain(odd)] == []
    seen = []
    torch.vmap(lambda row: seen.append(torch_internals.is_plain(row)) or row)(x)
    assert seen == [False]


def test_transforms_and_tracers_are_noticed():
    def note(x):
        seen.append((torch_internals.is_transformed(), torch_internals.is_observed()))
        return x + 1

    seen, x = [], torch.ones(2)
    with torch.device("cpu"), torch.inference_mode():
        note(x)
    torch.vmap(note)(x)
    with forward_ad.dual_level():
        note(x)
    with torch_internals.TorchDispatchMode():
        seen.append((torch_internals.is_transformed(), torch_internals.is_observed()))
    assert seen == [(False, False), (True, True), (True, True), (False, True)]


@pytest.mark.parametrize("name", ["lazy zeros", "a part of lazy zeros", "a lazy negation"])
def test_a_lazy_tensor_is_read_as_its_elements(name):
    c, lazy = (
        rule("model N -> real[1] input x: real[1]", "N(x * 3) >= 1", "simd"),
        unusual_tensors()[name],
    )
    x, elements = torch.ones(2, 1, requires_grad=True), lazy.clone()
    for given in (elements, lazy):  # so that the kernel is already trusted
        assert torch.equal(c(N=lambda _: given, x=x).loss, (1 - elements[:, 0]).relu())  # noqa: B023
        seen = []
        c(N=lambda z: seen.append(z) or z, x=x)  # noqa: B023
        assert torch.equal(torch.autograd.grad(seen[0], x, given)[0].clone(), elements * 3)


def test_a_launch_copies_what_is_lazy_and_refuses_what_it_cannot_address():
    def kernel(tl, tm, source, target, real):
        source, target = tl.input(source, real, 1), tl.output(target, real, 1)
        for _ in tl.blocks():
            target[0] = source[0] + 1

    program, target = (
        machine.MachineCode(kernel, torch.float32, [machine.Pointer] * 2),
        torch.ones(2, 1),
    )
    for name, source in {**unusual_tensors(), "expanded": torch.ones(()).expand(2, 1)}.items():
        if "lazy" in name:
            loops.launch(program, [source, target], [], 2, 1)
            assert torch.equal(target, source.clone() + 1)
        else:
            with pytest.raises(ValueError):
                loops.launch(program, [source, target], [], 2, 1)
