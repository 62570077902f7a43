"""Generated modules: what they export, and that they can be stored, scripted and exported."""

import copy
import importlib.util
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import dl2c
import dl2c_runtime
from dl2c import compiler
from dl2c.backend import module_text
from dl2c.diagnostics import Source
from helpers import EXAMPLES, TESTS, mlp, rule, tensor

SPEC = "input x: real[3] param e = 0.5 constraint c: x <= e"


def imported(code, folder):
    path = folder / "loss.py"
    path.write_text(code, encoding="utf-8")
    spec = importlib.util.spec_from_file_location("loss", path)
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def test_compiling_imports_no_torch_and_running_imports_no_compiler(tmp_path):
    write = f"import sys, dl2c.compiler as c; code = c.to_python(c.Source({SPEC!r}))"
    write += "; open('loss.py', 'w').write(code)"
    run = "import sys, torch, loss; assert loss.c(x=torch.ones(1, 3)).loss == 1.5"
    for script, absent in ((write, "torch"), (run, "dl2c")):
        command = [sys.executable, "-c", f"{script}; assert {absent!r} not in sys.modules"]
        subprocess.run(command, cwd=tmp_path, check=True)


def test_a_module_of_another_format_is_recompiled_from_its_spec(tmp_path, monkeypatch):
    assert module_text.FORMAT == dl2c_runtime.FORMAT
    code = compiler.to_python(
        Source(SPEC.replace("<=", "<")), compiler.Settings("torch", "dl2(xi = 3)")
    )
    stale = code.replace(f"FORMAT = {module_text.FORMAT}", "FORMAT = 0").replace(
        "rt.Stage", "rt.Gone"
    )
    c = imported(stale, tmp_path).c
    assert c(x=tensor([0.5, 0, 0])).loss == 3 and c.backend == "torch"


@pytest.mark.parametrize(
    "comment", ['"""; import os #', "\\", '\\"', "\x00\x0c\u2028\x1b[2J", '"', "{0} é 字"]
)
def test_the_text_of_a_spec_stays_text(comment, tmp_path):
    spec = f"input größe, λ: real\nconstraint règle: größe <= λ # {comment}"
    loaded = imported(compiler.to_python(Source(spec)), tmp_path)
    assert spec == loaded.SPEC and loaded.règle(größe=tensor(3), λ=tensor(1)).loss == 2


def test_names_in_a_spec_do_not_collide_with_generated_ones(backend):
    spec = """
        input row, live, dtype, t1, v1, loss, tl: real[ROWS]
        const REAL = [0, 1]
        def device: row + live + dtype
        constraint range: device + t1 + v1 + loss + tl <= 0, row[REAL] <= 0
        constraint range_loss: max(row) <= 0
    """
    loaded = dl2c.compile(spec, backend=backend)
    given = dict.fromkeys(["row", "live", "dtype", "t1", "v1", "loss", "tl"], torch.ones(1, 2))
    assert loaded.range(**given).loss == 16 and loaded.range_loss(**given).loss == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("groups", lambda: (torch.randn(4, 100) * 3, torch.tensor(0.05))),
        ("shortest_paths", lambda: (torch.randn(4, 5), torch.rand(4, 5, 5) > 0.5, 5)),
        ("digits", lambda: (torch.ones(4, dtype=torch.bool), torch.arange(4), torch.randn(4, 10))),
    ],
)
def test_pure_functions_pass_script_and_export(name, arguments):
    loaded = dl2c.load(EXAMPLES / f"{name}.dl2", backend="torch")
    function, given = getattr(loaded, loaded.__all__[0]).function, arguments()

    class Loss(nn.Module):
        def forward(self, *given):
            return function(*given)

    for variant in (torch.jit.script(function), torch.export.export(Loss(), given).module()):
        torch.testing.assert_close(variant(*given), function(*given), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_every_term_passes_script():
    import terms

    formula = ", ".join(f"{text} = 0.01" for text in terms.TERMS)
    assert torch.jit.script(rule(terms.DECLARATIONS, formula).function).graph


def test_value_and_grad_equals_autograd(backend):
    c = rule("model N -> logits[3] input x: any input w: real", "N(x).p[0] <= w * w", backend)
    net, x, w = mlp(4, 3), torch.randn(5, 4, requires_grad=True), torch.rand(5, requires_grad=True)
    out, gradients = c.value_and_grad(N=net, x=x, w=w)
    assert out.loss.grad_fn is None and x.grad is None and net[1].weight.grad is None
    expected = torch.autograd.grad(c(N=net, x=x, w=w).loss.sum(), (x, w))
    torch.testing.assert_close((gradients["x"], gradients["w"]), expected)


def test_options_gives_a_configured_copy():
    c = rule("input x: real", "forall t[]: t in [0, 1] -> t <= x")
    lazy = copy.deepcopy(c.options(steps=1, step_size=1e-4))
    assert lazy(x=tensor(0)).loss < 1 and c(x=tensor(0)).loss == 1


def test_a_rule_runs_inside_a_compiled_training_step():
    c = dl2c.compile(SPEC).c
    step = torch.compile(lambda x: c(x=2 * x).loss.sum(), backend="aot_eager")
    x = tensor([1, 0, 2], grad=True)
    step(x).backward()
    assert x.grad.tolist() == [[2, 0, 2]]


def test_a_module_of_the_first_format_opens_whole(tmp_path):
    code = (TESTS / "stored/format_1.py.txt").read_text(encoding="utf-8")
    stored, x, model = imported(code, tmp_path), tensor([1, 0]), nn.Identity()
    assert stored.robust(N=model, x=x).loss == 0.25 and stored.query(M=model).found
    with stored.lift.attach(model):
        assert model(x).tolist() == [[1, 2]]
    assert pickle.loads(pickle.dumps(stored.robust)).backend == "torch"


@pytest.mark.parametrize(
    "name", ["lambda", "torch", "self", "None", "_", "__class__", "tm", "i1", "kept1", "total1"]
)
def test_any_name_works_or_is_refused_clearly(name):
    specs = {
        f"input {name}: real[2] constraint c: sum({name}) <= 1": lambda c: c(
            **{name: tensor([1, 2])}
        ),
        f"input x: real[{name}] constraint c: sum(x) <= 1": lambda c: c(x=tensor([1, 2])),
        f"input x: real[2] def {name}: x * x constraint c: sum({name}) <= 3": lambda c: c(
            x=tensor([1, 2])
        ),
        f"input x: real constraint {name}: x <= 1": lambda c: c(x=tensor(3)),
    }
    for spec, call in specs.items():
        try:
            loaded = dl2c.compile(spec)
        except dl2c.SpecError as error:
            assert name in error.diagnostics[0].message
        else:
            assert call(getattr(loaded, loaded.__all__[0])).loss == 2


def test_a_carriage_return_ends_a_comment():
    c = dl2c.compile("input x: real\rconstraint c: x < 9 # one\r, x <= 1").c
    assert c(x=tensor(3)).loss == 2


def test_a_bound_output_goes_under_the_whole_text_of_its_call():
    long = "x" * 70
    rule = dl2c.compile(
        f"model N -> real  input {long}: real  constraint c: N(a={long}) <= N(b={long})"
    ).c
    outputs = {f"N(b={long})": torch.tensor([1.0]), f"N(a={long})": torch.tensor([4.0])}
    assert rule(N=outputs).loss.tolist() == [3]
