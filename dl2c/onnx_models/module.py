"""The module that runs an ONNX graph on a batch, whatever batch it was exported for."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dl2c import fixed_batch
from dl2c.onnx_models.batching import GraphInput, per_sample, shapes_for_one
from dl2c.onnx_models.evaluation import Memo, Scope
from dl2c.onnx_models.host_values import Constant
from dl2c.onnx_models.operators.onnx_control import DataDecides
from dl2c.onnx_models.program import program_of
from dl2c.onnx_models.reference import Reference, filled
from dl2c.onnx_models.weights import weights_of
from dl2c_runtime.torch_internals import has_forward_hooks


class LabelAndScores(NamedTuple):
    """The outputs of a classical classifier. The scores are probabilities, if it has those."""

    label: Tensor
    scores: Tensor


class OnnxModel(nn.Module):
    """An ONNX graph as a torch module, which takes and gives tensors with a batch axis.

    Several outputs come as a tuple. Its parameters have the names of the file's weights, and its
    submodules those of the values that the nodes give.

    An input that has an initializer is left out of a call, unless the call lists every input of the
    graph. There, None keeps the initializer.
    """

    def __init__(self, model: Any, literals: Collection[str] = ()) -> None:
        """`literals` names the initializers that were `Constant` nodes in the file."""
        super().__init__()
        program = program_of(model)
        self._all_inputs = [GraphInput.of(value) for value in model.graph.input]
        self._inputs = [x for x in self._all_inputs if x.name not in program.constants]
        if not self._inputs:
            raise ValueError("the ONNX graph has no input")
        self._reference: Reference | None = None
        self._memo = Memo()
        self._is_classical = any(x.operator.startswith("ai.onnx.ml.") for x in program.steps)
        # A call such as `.double()` gives these two buffers one type, which all floats then take.
        self._single: Tensor
        self._double: Tensor
        self.register_buffer("_single", torch.empty(0, dtype=torch.float32), persistent=False)
        self.register_buffer("_double", torch.empty(0, dtype=torch.float64), persistent=False)

        self._weights: dict[str, tuple[nn.Module, str]] = {}
        self._taps: dict[str, nn.Module] = {}
        self._program, self._skeleton = program, b""
        weights = weights_of(model, program, literals)
        for name, constant in program.constants.items():
            if name in weights:
                self._weights[name] = self._hold(name, constant.host)
        fixed = {name: x for name, x in program.constants.items() if name not in weights}
        self._program = replace(program, constants=fixed)
        for step in program.steps:
            self._taps |= {name: self._submodule(name.split(".")) for name in step.outputs if name}
        for proto in model.graph.initializer:
            proto.CopyFrom(type(proto)(name=proto.name, data_type=proto.data_type))
        self._skeleton = model.SerializeToString()

    def forward(self, *arguments: Tensor | None) -> Tensor | tuple[Tensor, ...]:
        given = {
            declared: x
            for declared, x in zip(self._inputs_for(len(arguments)), arguments, strict=True)
            if x is not None
        }
        if missing := [declared.name for declared in self._inputs if declared not in given]:
            raise TypeError(f"the ONNX input {missing[0]} has no initializer, so it needs a value")
        outputs = self._program.outputs
        watched = [name for name, tap in self._taps.items() if has_forward_hooks(tap)]
        exact = self._values(given, [*outputs, *watched], self._runs_singly(given, watched))
        results = [x if x.is_floating_point() else x.to(self._single.dtype) for x in exact]
        for name, value in zip(watched, results[len(outputs) :], strict=True):
            if self._taps[name](value) is not value:
                raise ValueError(
                    f"{name} is inside an ONNX model, so it can be read but not changed"
                )
        if self._is_classical and len(outputs) == 2 and not exact[0].is_floating_point():
            return LabelAndScores(*results[:2])
        return results[0] if len(outputs) == 1 else tuple(results[: len(outputs)])

    def dl2c_input_dtypes(self, arguments: int | None = None) -> list[torch.dtype]:
        """Returns the type to which each argument is cast, before the graph sees it.

        `arguments` is the number of them, for a call that also lists inputs with initializers.
        """
        inputs = self._inputs if arguments is None else self._inputs_for(arguments)
        return [self._present(x.dtype) for x in inputs]

    def dl2c_reference(self) -> "OnnxModel":
        """Returns the model with its present weights, run by onnxruntime. A query confirms on it.

        onnxruntime would round the inputs of a model that has been converted to a wider type,
        and so check another point. Such a model is its own reference.
        """
        if any(
            torch.promote_types(x.dtype, self._present(x.dtype)) != x.dtype for x in self._inputs
        ):
            return self
        twin = copy.copy(self)
        fixed = {name: constant.host for name, constant in self._program.constants.items()}
        twin._reference = Reference(self._skeleton, fixed | self._weight_values())
        twin._reference.session([x.name for x in self._inputs], self._program.outputs)
        return twin

    def _inputs_for(self, count: int) -> list[GraphInput]:
        if count not in (len(self._inputs), len(self._all_inputs)):
            names = ", ".join(x.name for x in self._inputs)
            raise TypeError(
                f"the ONNX model takes {len(self._inputs)} inputs, not {count}: {names}"
            )
        return self._inputs if count == len(self._inputs) else self._all_inputs

    def _precision(self) -> torch.dtype | None:
        return self._single.dtype if self._single.dtype == self._double.dtype else None

    def _present(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the type that stands for `dtype`, after any call such as `.double()`."""
        return (self._precision() or dtype) if dtype.is_floating_point else dtype

    def _values(
        self, given: Mapping[GraphInput, Tensor], names: Sequence[str], singly: bool
    ) -> list[Tensor]:
        """Runs the graph on groups of the batch size that the file fixes, or `singly`."""
        first = given[self._inputs[0]]
        group, shapes = self._inputs[0].group(first), {}
        if singly:
            shapes = self._memo.get(("shapes", group), lambda: shapes_for_one(self._program, group))
            given, group = {declared.for_one(): x for declared, x in given.items()}, 1
        inputs = {
            declared.name: declared.fitted(x, group).to(self._present(declared.dtype))
            for declared, x in given.items()
        }
        return [per_sample(x, group)[: len(first)] for x in self._batched(inputs, names, shapes)]

    def _runs_singly(self, given: Mapping[GraphInput, Tensor], watched: Sequence[str]) -> bool:
        """Whether the file fixes a batch size above 1, which its graph can do without."""
        if self._reference or self._inputs[0].group(given[self._inputs[0]]) == 1:
            return False
        names = [*self._program.outputs, *watched]
        forms = tuple((x.shape[1:], x.dtype, x.device) for x in given.values())

        def run(singly: bool, tensors: Sequence[Tensor]) -> list[Tensor]:
            return self._values(dict(zip(given, tensors, strict=True)), names, singly)

        def is_alike() -> bool:
            likes = [
                torch.empty(shape, dtype=self._present(declared.dtype), device=device)
                for declared, (shape, _, device) in zip(given, forms, strict=True)
            ]
            has_branches = any(step.bodies for step in self._program.steps)
            return not has_branches and fixed_batch.gives_the_same(
                partial(run, True), partial(run, False), likes
            )

        return self._memo.get(("singly", forms, *names), is_alike)

    def _batched(
        self, inputs: Mapping[str, Tensor], names: Sequence[str], shapes: Mapping[str, Constant]
    ) -> list[Tensor]:
        """Runs the graph once for each entry of the inputs, under `vmap` where it can."""
        held = {**self._program.constants, **shapes, **self._weight_values()}
        batches, precision = list(inputs.values()), self._precision()

        def run(*sample: Tensor, is_mapped: bool = False) -> list[Tensor]:
            given = dict(zip(inputs, sample, strict=True))
            if self._reference:
                return self._reference(given, names)
            scope = Scope(held | given, self._memo, batches[0].device, precision, is_mapped)
            scope.run(self._program)
            results = [scope.tensor(scope.values[name]) for name in names]
            for name, result in zip(names, results, strict=True):
                if not isinstance(result, Tensor):
                    raise ValueError(
                        f"{name} is an ONNX sequence, which is unsupported as a result"
                    )
            return results

        if not len(batches[0]):  # the shapes of the results come from one made-up sample
            zeros = (x.new_zeros(x.shape[1:]) for x in batches)
            return [result[None][:0] for result in run(*zeros)]
        if self._memo.can_be_mapped and not self._reference and len(batches[0]) > 1:
            try:
                return torch.vmap(run)(*batches, is_mapped=True)
            except DataDecides:
                self._memo.can_be_mapped = False
        samples = [run(*sample) for sample in zip(*batches, strict=True)]
        return [torch.stack(column) for column in zip(*samples, strict=True)]

    def _weight_values(self) -> dict[str, Tensor]:
        return {name: getattr(*place) for name, place in self._weights.items()}

    def _hold(self, name: str, value: Tensor) -> tuple[nn.Module, str]:
        """Registers a weight as a parameter, and returns its owner and its name there."""
        *path, last = name.split(".")
        owner = self._submodule(path)
        while not last or hasattr(owner, last):
            last += "_"
        owner.register_parameter(last, nn.Parameter(value))
        return owner, last

    def _submodule(self, path: Sequence[str]) -> nn.Module:
        owner: nn.Module = self
        for name in path:
            while not name or not isinstance(getattr(owner, name, owner), nn.Module):
                name += "_"
            if not hasattr(owner, name):
                owner.add_module(name, nn.Identity())
            owner = getattr(owner, name)
        return owner

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Also loads the constants that an earlier release trained as weights."""
        trained = {
            name: Constant(state_dict.pop(prefix + name).detach().to(constant.host, copy=True))
            for name, constant in self._program.constants.items()
            if getattr(state_dict.get(prefix + name), "shape", None) == constant.host.shape
        }
        if trained:
            self._program = replace(self._program, constants={**self._program.constants, **trained})
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle. One from the release that kept `_steps` is rebuilt from its graph."""
        super().__setstate__(state)
        if "_steps" not in state:
            return
        values = {name: getattr(*place) for name, place in state["_constants"].items()}
        input_types = [getattr(*place) for place in state["_input_types"]]
        vars(self).clear()
        OnnxModel.__init__(self, filled(state["_skeleton"], values))
        self.to(input_types[0].device).train(state["training"])
        for declared, like in zip(self._inputs, input_types, strict=True):
            if declared.dtype != like.dtype:
                self.to(like.dtype)
        for name, (owner, last) in self._weights.items():
            if isinstance(values[name], nn.Parameter):  # an optimiser in the pickle may hold it
                setattr(owner, last, values[name])
