"""Rules inside the tools that people train with."""

import copy
import io
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn

import dl2c
from dl2c_runtime import EmptyDomainWarning
from helpers import EXAMPLES, NAN, mlp, rule, tensor

SPEC = """
model N -> logits[3], "1"[16]  input x: real[8]  input y: int
constraint robust: forall z[8]: normInf(z - x) <= 0.1 -> N(z).p[y] > 0.6
constraint sure: y = 0 -> N(x).p[0] > 0.6, N(x).p[2] < 0.9
augment nudge strength 3: x[0] > 0.5 -> class(N(x)) = 1
"""
RULES = dl2c.compile(SPEC)


def batch(size=16):
    return {"x": torch.rand(size, 8), "y": torch.randint(3, [size])}


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def test_a_weight_of_0_trains_as_without_the_rule():
    model, given = mlp(8, 3), batch()
    model[3].weight.data *= 1e4  # probabilities of exactly 0 and 1
    plain = gradients(model, F.cross_entropy(model(given["x"]), given["y"]))
    steep = rule(
        "model N -> logits[3] input x: real[8] input y: int", "sqrt(N(x).p) > 1 / N(x).p[y]", "auto"
    )
    for c in (RULES.robust, RULES.sure, steep):
        loss = F.cross_entropy(model(given["x"]), given["y"]) + 0 * c(N=model, **given).loss.mean()
        assert loss.isfinite()
        torch.testing.assert_close(gradients(model, loss), plain, rtol=0, atol=0)


def test_a_resumed_run_equals_one_never_stopped():
    def start():
        parts = nn.ModuleDict({"model": mlp(8, 3), "weight": dl2c.AutoWeight(0.9)})
        return parts, torch.optim.Adam(parts.parameters(), 0.01), dl2c.compile(SPEC).robust

    def train(parts, optimiser, robust):
        for given in (batch() for _ in range(15)):
            task = F.cross_entropy(parts.model(given["x"]), given["y"])
            optimiser.zero_grad()
            parts.weight(task, robust(N=parts.model, **given)).backward()
            optimiser.step()

    train(*(first := start()))
    torch.save(
        [first[0].state_dict(), first[1].state_dict(), torch.get_rng_state()], file := io.BytesIO()
    )
    train(*first)
    second, saved = start(), torch.load(io.BytesIO(file.getvalue()))
    second[0].load_state_dict(saved[0])
    second[1].load_state_dict(saved[1])
    torch.set_rng_state(saved[2])
    train(*second)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_weight_reaches_its_target_at_any_scale(scale):
    c = rule("input v: real", f"{scale} * v <= 0", "auto")
    shift, weight = torch.tensor(0.0, requires_grad=True), dl2c.AutoWeight(0.8)
    optimiser, noise = torch.optim.SGD([shift], 0.05), torch.randn(500)
    for _ in range(1200):
        result = c(v=shift + noise)
        optimiser.zero_grad()
        weight(1 + (shift / 2) ** 2, result).backward()
        optimiser.step()
    assert result.satisfied.float().mean() == pytest.approx(0.8, abs=0.02)


def test_the_weight_moves_only_on_finite_training_steps():
    c, weight = rule("input v: real", "v <= 0"), dl2c.AutoWeight().half()
    assert weight(torch.tensor(2.0), c(v=tensor(-1))) == 2
    weight(torch.tensor(2.0), c(v=tensor(1)))
    before = weight.value
    weight(torch.tensor(2.0), c(v=tensor(NAN)))
    weight(torch.tensor(2.0), c(v=tensor()))
    with torch.no_grad():
        weight(torch.tensor(2.0), c(v=tensor(5)))
    weight.eval()(torch.tensor(2.0), c(v=tensor(5)))
    assert weight.value == before > 0 and before.dtype is torch.float32


def test_accumulated_gradients_are_those_of_the_whole_batch():
    model, given = mlp(8, 3), batch()
    whole = gradients(model, RULES.sure(N=model, **given).loss.mean())
    for x, y in zip(given["x"].chunk(4), given["y"].chunk(4), strict=True):
        RULES.robust(N=model, x=x, y=y)  # a search in between leaves the sums alone
        (RULES.sure(N=model, x=x, y=y).loss.mean() / 4).backward()
    torch.testing.assert_close([x.grad for x in model.parameters()], list(whole))


def test_under_autocast_and_a_compiled_model():
    model, given, robust = mlp(8, 3), batch(), RULES.robust.options(seed=0)
    expected = robust(N=model, **given).loss
    found = robust(N=torch.compile(model, backend="aot_eager"), **given).loss
    torch.testing.assert_close(gradients(model, found.sum()), gradients(model, expected.sum()))
    with torch.autocast("cpu", torch.bfloat16):
        low = robust(N=model, **given).loss
    torch.testing.assert_close(low, expected, atol=0.02, rtol=0)
    assert all(x.any() for x in gradients(model, low.sum()))


def test_a_retained_graph_gives_its_gradient_again():
    v = tensor([1, 2], grad=True)
    loss = 3 * rule("input v: real[2]", "v * v <= 0", "auto")(v=v).loss.sum()
    first, second = (torch.autograd.grad(loss, v, retain_graph=True)[0] for _ in range(2))
    assert first.tolist() == second.tolist() == [[6, 12]]


def test_an_output_can_stand_for_a_model_that_is_called_once():
    model, given = mlp(8, 3), batch()
    expected, logits = RULES.sure(N=model, **given).loss, model(given["x"])
    assert torch.equal(RULES.sure(N=logits, y=given["y"]).loss, expected)
    _, slopes = RULES.sure.value_and_grad(N=logits, y=given["y"])
    assert torch.equal(
        slopes["N"], torch.autograd.grad(RULES.sure(N=logits, **given).loss.sum(), logits)[0]
    )
    with pytest.raises(TypeError, match="is missing y;"):
        RULES.sure(N=logits)
    with pytest.raises(TypeError, match="only where a rule has no search"):
        RULES.robust(N=logits, **given)


@pytest.mark.parametrize("formula", ["w >= 0, sum(w) = 1", "w[0] > 0.1 -> sum(w) = 1"])
def test_the_rules_agree_with_the_whole_where_rounding_decides(formula):
    result = rule("input w: real[5]", formula, "auto")(w=torch.rand(500, 5).softmax(1))
    assert 0 < result.satisfied.sum() < 500
    assert torch.equal(result.rules.satisfied.all(1), result.satisfied)


def test_a_value_that_half_precision_rounds_still_fires():
    formula = "forall z[2]: z[0] = 0.3 and z[1] in [0, top] -> N(z) <= 9"
    pinned, model = rule("model N -> real input top: real", formula), nn.Linear(2, 1).half()
    with pytest.warns(EmptyDomainWarning):
        assert pinned(N=model, top=tensor(1, -1)).rules.fired[:, 0].tolist() == [True, False]


@pytest.mark.parametrize(("declared", "width"), [("real", 1), ("real[1]", 1), ("real[3]", 3)])
def test_a_model_may_squeeze_a_batch_of_one(declared, width):
    limit = rule(f"model N -> {declared} input x: real[3]", "N(x) <= 1")
    assert limit(N=lambda x: x[:, :width].squeeze(), x=tensor([3, 1, 0])).loss.tolist() == [2]


def test_data_of_another_type_than_the_model_names_the_remedy():
    with pytest.raises(RuntimeError, match=r"convert the data with `.to\(torch.float32\)`"):
        RULES.sure(N=mlp(8, 3), x=torch.rand(2, 8).double(), y=torch.zeros(2).long())


def test_a_constraint_can_be_exported_and_a_projection_says_that_it_cannot():
    limit = rule("model N -> real[2] input x: any", "N(x) <= 1", "auto")

    class Wrapped(nn.Module):
        def forward(self, x):
            return limit.project(N=x).values["N"] if self.training else limit(N=x).loss

    exported = torch.export.export(Wrapped().eval(), (torch.zeros(1, 2),)).module()
    assert exported(tensor([3, 0])).tolist() == [2]
    with pytest.raises(RuntimeError, match="`project` cannot be exported"):
        torch.export.export(Wrapped(), (torch.zeros(1, 2),))


def test_projected_values_can_be_bound_back():
    ordered = rule("model A -> (a: real, b: real) input x: any", "A(x).a <= A(x).b")
    given = {"a": tensor(2), "b": tensor(0)}
    assert not ordered(A=given).satisfied and ordered(A=ordered.project(A=given).values).satisfied


PAIR = """model N -> real[K]  input a: real[2]  input b: real[2]
constraint close: sum(abs(N(a) - N(b))) <= sum(a)"""


def test_a_dict_of_outputs_can_stand_for_a_model_that_is_called_twice():
    close, a = dl2c.compile(PAIR).close, torch.tensor([[0.5, 0.5]])
    for first in ([4.0, 0.0], [0.0, -6.0], [0.25, 0.0]):  # later calls take the shortcut
        outputs = {"N(b)": torch.zeros(1, 2), "N(a)": torch.tensor([first])}
        assert close(N=outputs, a=a).loss.item() == max(0, sum(map(abs, first)) - 1)
    _, slopes = close.value_and_grad(N=outputs | {"N(a)": torch.tensor([[4.0, -1.0]])}, a=a)
    assert (slopes["N(a)"].tolist(), slopes["N(b)"].tolist()) == ([[1, -1]], [[-1, 1]])
    for wrong in ({"a": a, "b": a}, {"N(a)": a}, [a, a], a):
        with pytest.raises(TypeError, match=r'its calls, {"N\(a\)": ..., "N\(b\)": ...}'):
            close(N=wrong, a=a)
    with pytest.raises(ValueError, match=r"must have shape \[batch, K\]"):
        close(N=outputs | {"N(b)": torch.zeros(1, 3)}, a=a)


def test_a_model_whose_output_changes_its_form_runs_once_and_is_checked():
    close, a, calls, width = dl2c.compile(PAIR).close, torch.ones(3, 2), [], 2

    def model(x):
        calls.append(x)
        return x.mul_(5)[:, :1].expand(-1, width) if width else x[:2]

    for width in (2, 2, 4, 4, 2):
        assert close(N=model, a=a, b=0 * a).loss.tolist() == [5 * width - 2] * 3
    assert len(calls) == 10 and (a == 1).all()
    width = 0
    with pytest.raises(ValueError, match="must have shape"):
        close(N=model, a=a, b=0 * a)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_rules_survive_copying(clone):
    model, given, robust = mlp(8, 3), batch(), RULES.robust.options(steps=2, seed=4)
    assert torch.equal(clone(robust)(N=model, **given).loss, robust(N=model, **given).loss)
    query = dl2c.compile("find z[8] where class(M(z)) = 1").query.options(seed=3)
    assert torch.equal(clone(query)(M=model).values["z"], query(M=model).values["z"])
    out = RULES.sure(N=model, **given)
    assert torch.equal(pickle.loads(pickle.dumps(out)).rules.fired, out.rules.fired)

    plain, attachment = model(given["x"]), clone(RULES.nudge).attach(model)
    (twin, its_own), nudged = clone((model, attachment)), model(given["x"])
    attachment.remove()
    assert torch.equal(twin(given["x"]), nudged) and not torch.equal(nudged, plain)
    its_own.remove()
    assert torch.equal(twin(given["x"]), plain) and torch.equal(model(given["x"]), plain)


def test_metrics_are_torchmetrics_metrics():
    c = rule("input v: real", "v > 0 -> v > 2, v < 9")
    metrics = torchmetrics.MetricCollection(
        {
            "all": c.metric(),
            "first": c.metric("conditional_violation", 0),
            "last": c.metric("global_violation", 1),
        }
    )
    metrics.update(c(v=tensor(-1, 1, 3)))
    assert metrics(c(v=tensor(10)))["all"] == 0
    found = pickle.loads(pickle.dumps(metrics)).compute()
    assert found == {"all": 0.5, "first": pytest.approx(1 / 3), "last": 0.25}


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "dl2c_runtime.metric", raising=False)
    monkeypatch.setitem(sys.modules, "torchmetrics", None)
    with pytest.raises(ImportError, match=r'torchmetrics: pip install "dl2c\[metrics\]"'):
        RULES.sure.metric()


@pytest.fixture
def examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)


def test_the_plain_loop(examples, capsys):
    import stack_plain

    stack_plain.main(epochs=2)
    row = next(x for x in capsys.readouterr().out.splitlines() if x.endswith("  robust"))
    assert float(row.split()[-2].rstrip("%")) > 50  # the accuracy


def test_lightning(examples):
    import stack_lightning

    quick = {"limit_train_batches": 4, "accumulate_grad_batches": 2, "enable_progress_bar": False}
    first = stack_lightning.main(1, precision="bf16-mixed", accelerator="cpu", **quick)
    resumed = stack_lightning.main(
        1, first.checkpoint_callback.best_model_path, accelerator="cpu", **quick
    )
    assert resumed.lightning_module.weight.value == first.lightning_module.weight.value > 0
    assert 0 <= first.callback_metrics["satisfied"] <= 1


def test_the_hugging_face_trainer(examples):
    import stack_transformers

    quick = {"max_steps": 4, "save_steps": 2, "gradient_accumulation_steps": 2, "use_cpu": True}
    whole = stack_transformers.main("whole", **quick).model
    resumed = stack_transformers.main("resumed", resume="whole/checkpoint-2", **quick).model
    assert whole.rule_weight.value > 0
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_constraint_can_take_another_logic():
    spec = "input v: logits[2] constraint c using godel: class(v) = 0"
    c, v = dl2c.compile(spec).c.using("product"), tensor([0, 0])
    for own in (c, pickle.loads(pickle.dumps(c))):
        assert own(v=v).loss.item() == pytest.approx(0.693147)
    with pytest.raises(ValueError, match="did you mean `product`"):
        c.using("prodcut")
