"""The private names of torch that dl2c uses still mean what it takes them to mean."""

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


def test_schemas_tell_operators_apart():
    aten = torch.ops.aten
    assert torch_internals.argument_names(aten.add.Tensor) == {
        "self": None,
        "other": None,
        "alpha": 1,
    }
    assert torch_internals.schema_of(aten.add_.Tensor).is_mutable
    assert torch_internals.schema_of(aten.t.default).returns[0].alias_info
    assert torch_internals.schema_of(print) is None
    candidates = [aten.add.Tensor, aten.add.int, aten.add, None]
    assert list(map(torch_internals.is_dispatched, candidates)) == [True, False, False, False]


def test_writes_in_place_are_counted():
    before = torch_internals.writes_to(x := torch.zeros(2))
    x[1:].add_(1)
    assert torch_internals.writes_to(x) == before + 1


def test_a_function_is_applied_directly_and_found_from_its_node():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, seed):
            return 2 * seed

    y = torch_internals.direct_apply(Doubled)(x := torch.ones((), requires_grad=True))
    assert torch_internals.backward_of(y.grad_fn) is Doubled.backward
    assert y == 2 and torch.autograd.grad(y, x)[0] == 2


def test_forward_mode_can_be_turned_off():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(1), torch.ones(1))
        with torch_internals.forward_mode(False):
            doubled = dual * 2
        assert forward_ad.unpack_dual(doubled).tangent is None


def test_a_module_keeps_its_parts_where_they_are_looked_for():
    model = torch.nn.Sequential(norm := torch.nn.BatchNorm1d(2))
    assert isinstance(norm, torch_internals.NormLayer)
    assert isinstance(torch.nn.InstanceNorm1d(2), torch_internals.NormLayer)
    assert vars(model)[torch_internals.CHILDREN] == {"0": norm}
    assert vars(norm)[torch_internals.PARAMETERS]["bias"] is norm.bias
    assert vars(norm)[torch_internals.BUFFERS]["running_var"] is norm.running_var
    traced = torch.jit.trace(torch.nn.Linear(2, 2), torch.ones(1, 2))
    assert getattr(traced, torch_internals.PARAMETERS)["bias"] is traced.bias
    wrapper = torch.compile(model, backend="eager")
    assert wrapper.get_submodule(torch_internals.COMPILED_CHILD) is model
    model.compile(backend="eager")
    assert callable(vars(model)[torch_internals.COMPILED_CALL])


def test_hooks_are_noticed():
    layer, every = torch.nn.ReLU(), torch.nn.modules.module
    assert not torch_internals.has_forward_hooks(layer) and not torch_internals.has_global_hooks()
    with layer.register_forward_hook(print):
        assert torch_internals.has_forward_hooks(layer)
    for register in (every.register_module_forward_hook, every.register_module_forward_pre_hook):
        with register(print):
            assert torch_internals.has_global_hooks()


def test_nested_values_are_walked():
    nested = {"a": (1, [2]), "b": 3}
    assert torch_internals.tree_leaves(nested) == [1, 2, 3]
    assert torch_internals.tree_map(str, nested) == {"a": ("1", ["2"]), "b": "3"}


def test_the_numbers_in_an_archive_keep_their_meaning():
    enums = torch_internals.archive_enums()
    assert enums["as_scalar_type"][7] is torch.float32 and enums["as_layout"][7] is torch.strided
    assert enums["as_memory_format"][2] is torch.channels_last


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
def test_onednn_computes_what_torch_does():
    rows, matrix = torch.randn(4, 3), torch.randn(3, 5)
    torch.testing.assert_close(torch_internals.onednn_product(rows, matrix), rows @ matrix)
    x, weight, bias = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3), torch.randn(4)
    settings = [[1, 1], [2, 2], [1, 1], 1]
    packed = torch_internals.onednn_weight(weight, settings, list(x.shape))
    found = torch_internals.onednn_convolution(x, packed, bias, settings, has_relu=True)
    torch.testing.assert_close(found, torch.conv2d(x, weight, bias, stride=2, padding=1).relu())
    assert torch_internals.has_bfloat16_products() in (True, False)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="only CUDA has pools")
def test_the_allocator_can_be_told_that_a_capture_is_over(monkeypatch):
    calls = []  # `setattr` fails if torch has dropped the name
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *given: calls.append(given))
    torch_internals.stop_allocating_to((0, 1), torch.device("cuda", 2))
    assert calls == [(2, (0, 1))]
