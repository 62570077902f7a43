"""The networks of a property, their tensors, and a node for each element that it names."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from dl2c.frontend.vnnlib.syntax import Bracketed, Misread, quoted
from dl2c.ir.node import Node, Op
from dl2c.ir.types import REAL, Type

MAX_ELEMENTS = 2**24  # of one tensor
MAX_RANK = 12
MAX_TENSORS = 256
DEFAULT_MODEL = "N"

_NAME = re.compile(r"[^\W\d_]\w{0,199}")
_INDEXED = re.compile(r"(\w++)\s*+(?:\[([^\]]*+)\])?")
_INDICES = re.compile(r"\s*+(?:[0-9]{1,18}+\s*+(?:,\s*+[0-9]{1,18}+\s*+)*+)?")
_CONSTANT = re.compile(r"([XY])((?:_[0-9]{1,18}+)++)")
_FLOATS = ("real", "float16", "bfloat16", "float32", "float64", "double")
_INTEGERS = re.compile(r"u?int(8|16|32|64)")
_ROLES = {"declare-input": "input", "declare-hidden": "hidden", "declare-output": "output"}
_SCALAR = Type(REAL)

Index = tuple[int, ...]

# A leaf for the element at `index` of `tensor`. Each element has one node, until it is gathered.
element = Op("element", lambda **_: _SCALAR)


@dataclass(eq=False)
class Tensor:
    """An input, a hidden layer or an output that a property declares."""

    name: str
    role: str  # input, hidden or output
    kind: str  # its element type, as written
    shape: Index
    start: int  # the offset of its declaration in the text
    onnx_name: str | None = None
    is_initialized: bool = False  # the model has its own value for this input

    @property
    def is_whole(self) -> bool:
        return "int" in self.kind

    @property
    def whole_range(self) -> tuple[int, int]:
        count = 2 ** int(self.kind.partition("int")[2])
        return (0, count - 1) if self.kind[0] == "u" else (-count // 2, count // 2 - 1)

    @property
    def is_searched(self) -> bool:
        return self.role == "input" and not self.is_initialized

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def place(self, index: Index) -> int:
        """Returns where the element at `index` lies in the flattened tensor."""
        place = 0
        for size, position in zip(self.shape, index, strict=True):
            place = place * size + position
        return place


@dataclass
class Network:
    model: str  # what it is bound as, which for an `equal-to` is the other network
    tensors: list[Tensor] = field(default_factory=list)

    def with_role(self, role: str) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.role == role]


class DeclaredTensors:
    def __init__(self) -> None:
        self.networks: dict[str, Network] = {}
        self.tensors: dict[str, Tensor] = {}
        self.version = 0  # the first declaration decides
        self.elements: dict[str, Node] = {}  # by each way in which they are written

    def declare_constant(self, form: Bracketed) -> None:
        """Reads a `declare-const` of version 1.0, and grows its tensor to hold that element."""
        self._use_version(1, form)
        word = form[1] if len(form) > 1 and type(form[1]) is str else ""
        if not word or form[2:] != ([[], "Real"] if form[0] == "declare-fun" else ["Real"]):
            raise Misread("expected `(declare-const NAME Real)`", form.start)
        match = _CONSTANT.fullmatch(word)
        if not match:
            hint = "inputs are named X_0, X_1, ... and outputs Y_0, Y_1, ..."
            raise Misread(f"{quoted(word)} is no input and no output", form.start, 1, hint)
        if word in self.elements:
            raise Misread(f"{quoted(word)} is declared twice", form.start, 1)
        name, index = match[1], tuple(map(int, match[2][1:].split("_")))
        if name not in self.tensors:
            role = "input" if name == "X" else "output"
            self.tensors[name] = Tensor(name, role, "Real", (1,) * len(index), form.start)
            network = self.networks.setdefault(DEFAULT_MODEL, Network(DEFAULT_MODEL))
            network.tensors.append(self.tensors[name])
        tensor = self.tensors[name]
        if len(index) != len(tensor.shape):
            raise Misread(f"the first {name} has another number of indices", form.start, 1)
        shape = tuple([max(size, i + 1) for size, i in zip(tensor.shape, index, strict=True)])
        tensor.shape = _checked(shape, form, 1)
        self.elements[word] = element(tensor=tensor, index=index)

    def declare_network(self, form: Bracketed) -> None:
        self._use_version(2, form)
        name = _name(form)
        if name in self.networks:
            raise Misread(f"`{name}` is declared twice", form.start, 1)
        network = Network(name)
        for position, part in enumerate(form[2:], 2):
            head = part[0] if isinstance(part, Bracketed) and part and type(part[0]) is str else ""
            if head in _ROLES:
                network.tensors.append(self._tensor(part))
            elif head in ("equal-to", "isomorphic-to"):
                if _name(part) not in self.networks or len(part) != 2:
                    raise Misread("expected the name of an earlier network", part.start, 1)
                network.model = self.networks[part[1]].model if head == "equal-to" else name
            else:
                expected = ", ".join([*_ROLES, "equal-to"])
                raise Misread(f"expected {expected} or isomorphic-to", form.start, position)
        inputs = network.with_role("input")
        if not (any(x.is_searched for x in inputs) and network.with_role("output")):
            raise Misread("a network needs an input and an output", form.start, 1)
        for tensor in inputs if len(inputs) > 1 else ():
            if tensor.onnx_name is not None:
                hint = "leave the names out, and declare the inputs in the model's order"
                raise Misread("inputs cannot be matched by name", tensor.start, 3, hint)
        self.networks[name] = network

    def new_element(self, form: Bracketed, item: int) -> Node:
        """Returns an element of version 2.0, for a word that is not in `elements` yet."""
        word = form[item]
        name, index = _indexed(form, item)
        tensor = self.tensors.get(name) if self.version == 2 else None
        if tensor is None:
            raise Misread(f"{quoted(word)} is not declared", form.start, item)
        if tensor.is_initialized:
            message = f"`{name}` is `initialized`, so only the model knows its value"
            raise Misread(message, form.start, item, "leave that word out to search it")
        if len(index) != len(tensor.shape) or any(map(int.__ge__, index, tensor.shape)):
            message = f"{quoted(word)} is no element of `{name}`, of shape {list(tensor.shape)}"
            raise Misread(message, form.start, item)
        node = self.elements.setdefault(f"{name}{list(index)}", element(tensor=tensor, index=index))
        self.elements[word] = node
        return node

    def _tensor(self, form: Bracketed) -> Tensor:
        name, role = _name(form), _ROLES[form[0]]
        if is_initialized := role == "input" and "initialized" in form[3:]:
            del form[form.index("initialized", 3)]
        has_shape = len(form) > 2 and type(form[2]) is str and form[2].endswith("]")
        if not has_shape or len(form) not in ((4,) if role == "hidden" else (3, 4)):
            onnx_name = ' "ONNX name"' * (role == "hidden")
            raise Misread(f"expected `({form[0]} NAME TYPE [SHAPE]{onnx_name})`", form.start)
        if name in self.tensors:
            raise Misread(f"`{name}` is declared twice", form.start, 1)
        if len(self.tensors) >= MAX_TENSORS:
            raise Misread(f"there are more than {MAX_TENSORS} tensors", form.start)
        kind, shape = _indexed(form, 2)
        if kind.lower() not in _FLOATS and not _INTEGERS.fullmatch(kind):
            hint = f"use one of {', '.join(_FLOATS)}, or an integer type such as uint8 or int64"
            raise Misread(f"{role}s of type {quoted(kind)} are not supported", form.start, 2, hint)
        tensor = Tensor(name, role, kind, _checked(shape, form, 2), form.start)
        tensor.is_initialized = is_initialized
        if len(form) == 4:
            tensor.onnx_name = _string(form, 3)
        self.tensors[name] = tensor
        return tensor

    def _use_version(self, version: int, form: Bracketed) -> None:
        if self.version not in (0, version):
            raise Misread("`declare-const` and `declare-network` cannot be mixed", form.start, 0)
        self.version = version


def places_of(elements: Iterable[Node]) -> list[int]:
    """Returns where each element lies in its flattened tensor."""
    return [x.attrs["tensor"].place(x.attrs["index"]) for x in elements]


def by_tensor(elements: Iterable[Node]) -> dict[Tensor, list[Node]]:
    """Groups elements, in the order of the declarations and then of the indices."""
    found: dict[Tensor, list[Node]] = {}
    for node in sorted(elements, key=lambda x: (x.attrs["tensor"].start, x.attrs["index"])):
        found.setdefault(node.attrs["tensor"], []).append(node)
    return found


def _name(form: Bracketed) -> str:
    if len(form) < 2 or type(form[1]) is not str or not _NAME.fullmatch(form[1]):
        hint = "a name is a letter, then up to 199 letters, digits and underscores"
        raise Misread("expected a name", form.start, 1, hint)
    return form[1]


def _indexed(form: Bracketed, item: int) -> tuple[str, Index]:
    match = _INDEXED.fullmatch(form[item])
    if not match:
        raise Misread(f"{quoted(form[item])} is no number and no name", form.start, item)
    indices = match[2] or ""
    if len(indices) > 100 * MAX_RANK or not _INDICES.fullmatch(indices):
        raise Misread("expected whole numbers from 0, with commas between", form.start, item)
    return match[1], tuple(map(int, indices.replace(",", " ").split()))


def _string(form: Bracketed, item: int) -> str:
    try:
        if type(form[item]) is str and form[item][0] == '"':
            return json.loads(form[item], strict=False)  # it has the same escapes
    except ValueError:
        pass
    raise Misread("expected a name in double quotes", form.start, item)


def _checked(shape: Index, form: Bracketed, item: int) -> Index:
    if len(shape) > MAX_RANK or not 0 < math.prod(shape) <= MAX_ELEMENTS:
        message = f"a tensor must have 1 to {MAX_ELEMENTS:,} elements, on {MAX_RANK} axes at most"
        raise Misread(message, form.start, item)
    return shape
