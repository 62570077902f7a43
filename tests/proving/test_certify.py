"""Training on interval bounds, against bounds by hand, dense samples and finite differences."""

import pickle
from functools import cache

import onnx.parser
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dl2c
from dl2c.proving.certifying import interval_layers, interval_pass

HEAD = "model N -> logits[3]\ninput x: real[4]\ninput y: int\nparam eps = 0.1\nconstraint rule:\n"
NEAR = "forall z[4]: normInf(z - x) <= eps -> "
ROBUST = NEAR + "class(N(z)) = y"


@cache
def rule(body=ROBUST, logic="dl2", head=HEAD, backend="torch"):
    return dl2c.compile(head + body, logic=logic, backend=backend).rule.options(certify=1.0)


def mlp(*middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), *(middle or [nn.ReLU()]), nn.Linear(8, 3))


def batch(model, count=16):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(1)) * 2
    x = x.to(next(model.parameters()).dtype)
    return {"x": x, "y": model(x).argmax(1)}


def by_hand(model, x, y, eps):
    """Upper bounds on each logit minus the label's."""
    centre, radius = x, torch.full_like(x, eps)
    for layer in model[:-1]:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            sizes = {"weight": layer.weight.abs(), "bias": torch.zeros_like(layer.bias)}
            centre, radius = layer(centre), torch.func.functional_call(layer, sizes, radius)
        else:
            lower, upper = layer(centre - radius), layer(centre + radius)
            centre, radius = (upper + lower) / 2, (upper - lower) / 2
    logits, weight = model[-1](centre), model[-1].weight
    spread = ((weight - weight[y, None]).abs() * radius[:, None]).sum(2)
    return logits - logits.gather(1, y[:, None]) + spread


def assert_same_with_gradients(found, expected, model, tolerance=2e-3):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    slopes = (torch.autograd.grad(x.sum(), list(model.parameters())) for x in (found, expected))
    torch.testing.assert_close(*slopes, atol=10 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("backend", ["torch", "simd"])
def test_dl2_sums_the_gaps_that_intervals_leave(backend):
    model = mlp(nn.ReLU(), nn.Linear(8, 8), nn.ReLU())
    data = batch(model)
    out, gaps = rule(backend=backend)(N=model, **data, eps=0.2), by_hand(model, **data, eps=0.2)
    assert_same_with_gradients(out.loss, gaps.relu().sum(1), model)
    assert (out.loss >= gaps.relu().sum(1)).all() and 0 < out.proved.sum() < 16
    assert out.proved.equal(out.loss == 0) and out.satisfied.equal(out.proved) and not out.witness


@pytest.mark.parametrize("logic", ["product", "semantic"])
@pytest.mark.parametrize("classes", [3, 30])
def test_product_gives_the_cross_entropy_of_the_worst_logits(logic, classes):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(2, 3, 3, 2, 1), nn.ReLU(), nn.Conv2d(3, 4, 2), nn.ReLU(), nn.Flatten()),
        nn.Linear(16, classes),
    )
    head = HEAD.replace("[3]", f"[{classes}]").replace("[4]", "[2, 6, 6]")
    x, y = torch.rand(5, 2, 6, 6), torch.arange(5) % 3
    out = rule(ROBUST.replace("[4]", "[2, 6, 6]"), logic, head)(N=model, x=x, y=y)
    expected = F.cross_entropy(by_hand(model, x, y, 0.1), y, reduction="none")
    assert_same_with_gradients(out.loss, expected, model)


def test_a_layer_has_the_bounds_that_the_prover_gives_it(monkeypatch):
    """With no radius, all that is left is the allowance for rounding."""
    model, body = mlp(), "forall z[4]: normInf(z - x) <= 0 -> N(z)[0] <= 0"
    data = batch(model)
    exact = model.double()(data["x"].double())[:, 0]
    quick = rule.__wrapped__(body, "qll")(N=model.float(), **data).loss - exact
    monkeypatch.setattr(interval_layers.IntervalLayer, "of", lambda *_: None)
    general = rule.__wrapped__(body, "qll")(N=model, **data).loss - exact
    assert (general > 0).all()
    torch.testing.assert_close(quick, general, rtol=0.2, atol=0)


def p(logits):
    return logits.softmax(-1)


def near(z, x):
    return (z - x).abs().amax(-1) <= 0.15


# Each body, where it assumes z to be, and what it then says of N(z), N(x), y and z.
RULES = {
    "conjuncts": (
        NEAR + "N(z)[0] <= 0.4 and N(z)[1] - N(z)[2] < 0.3",
        near,
        lambda v, u, y, z: (v[..., 0] <= 0.4) & (v[..., 1] - v[..., 2] < 0.3),
    ),
    "or": (
        NEAR + "class(N(z)) = 0 or not class(N(z)) = y or N(z).p[1] >= 0.33",
        near,
        lambda v, u, y, z: (v.argmax(-1) == 0) | (v.argmax(-1) != y) | (p(v)[..., 1] >= 0.33),
    ),
    "antecedent": (
        NEAR + "(N(z)[0] > N(z)[1] -> N(z)[2] != 0.1 and N(z)[2] < 0)",
        near,
        lambda v, u, y, z: (v[..., 0] <= v[..., 1]) | (v[..., 2] < 0),
    ),
    "own label": (
        NEAR + "class(N(z)) = class(N(x))",
        near,
        lambda v, u, y, z: v.argmax(-1) == u.argmax(-1),
    ),
    "distance": (
        NEAR + "norm2(N(z) - N(x)) <= 0.2",
        near,
        lambda v, u, y, z: (v - u).norm(dim=-1) <= 0.2,
    ),
    "l2": (
        "forall z[4]: norm2(z - x) <= eps -> class(N(z)) = y",
        lambda z, x: (z - x).norm(dim=-1) <= 0.15,
        lambda v, u, y, z: v.argmax(-1) == y,
    ),
    "monotone": (
        "forall d[] in [0, eps]: N(x + d * [1, 0, 0, 0])[0] >= N(x)[0] - 0.012",
        None,
        lambda v, u, y, z: v[..., 0] >= u[..., 0] - 0.012,
    ),
}


@pytest.mark.parametrize("logic", ["dl2", "product"])
@pytest.mark.parametrize("name", RULES)
def test_what_is_proved_holds_at_dense_samples(name, logic):
    (body, is_inside, holds), model = RULES[name], mlp()
    data = batch(model, 48)
    x, y, noise = data["x"], data["y"], torch.rand(1000, 1, 4) * 2 - 1
    out = rule(body, logic)(N=model, x=x, y=y, eps=0.15)
    if is_inside:
        z = x + 0.1499 * torch.cat([noise.sign(), F.normalize(noise, dim=-1), noise])
    else:
        z = x + 0.15 * noise.abs() * torch.tensor([1, 0, 0, 0])
    fine = holds(model(z), model(x), y, z) | (~is_inside(z, x) if is_inside else False)
    assert fine.all(0)[out.proved].all()
    assert 0 < out.proved.sum() < 48 and out.proved.sum() >= 0.15 * fine.all(0).sum()
    out.loss.sum().backward()
    assert all(x.grad.isfinite().all() for x in model.parameters()) and model[0].weight.grad.any()


@pytest.mark.parametrize("logic", ["godel", "s_godel", "s_product", "lukasiewicz", "qll"])
def test_every_logic_proves_the_same(logic):
    model, body = mlp(), RULES["or"][0]
    out, plain = (rule(body, own)(N=model, **batch(model)) for own in (logic, "dl2"))
    assert out.proved.equal(plain.proved) and out.loss.isfinite().all()


@pytest.mark.parametrize(("norm", "dual"), [("norm2", 2), ("norm1", torch.inf)])
def test_the_first_layer_uses_a_balls_own_shape(norm, dual):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    out = rule(f"forall z[4]: {norm}(z - x) <= eps -> N(z)[1] <= -9")(N=model, x=x, eps=0.5)
    expected = model(x)[:, 1] + 0.5 * model.weight[1].norm(dual) + 9
    assert_same_with_gradients(out.loss, expected, model)


def test_a_rule_with_no_input_is_one_sample_and_can_be_learned():
    own, model = rule("forall z[4] in [-1, 1]: N(z)[0] >= 1"), mlp()
    optimiser = torch.optim.Adam(model.parameters(), 0.1)
    assert own(N=model).proved.tolist() == [False]
    for _ in range(20):
        optimiser.zero_grad()
        own(N=model).loss.backward()
        optimiser.step()
    assert own(N=model).proved.tolist() == [True]
    assert (model(torch.rand(5000, 4) * 2 - 1)[:, 0] >= 1).all()


def test_a_count_that_bounds_cannot_settle_has_a_finite_loss():
    model = mlp()
    out = rule(NEAR + "count(N(z) > 0) < 2")(N=model, **(data := batch(model, 48)))
    assert out.loss.isfinite().all() and out.proved.any()
    assert ((model(data["x"]) > 0).sum(1) <= 1)[out.proved].all()


def test_an_onnx_model_learns_a_vnnlib_property(tmp_path):
    graph = """<ir_version: 8, opset_import: ["" : 13]> net (float[1, 2] x) => (float[1, 2] y)
    <float[2, 2] w = {2, 0, 1, 1}> { y = MatMul(x, w) }"""
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "net.onnx")
    (tmp_path / "p.vnnlib").write_text("""
        (declare-const X_0 Real) (declare-const X_1 Real)
        (declare-const Y_0 Real) (declare-const Y_1 Real)
        (assert (>= X_0 0.1)) (assert (<= X_0 1)) (assert (>= X_1 0)) (assert (<= X_1 1))
        (assert (>= Y_0 (+ Y_1 1.5)))
    """)
    model = dl2c.load_onnx(tmp_path / "net.onnx")
    safe = dl2c.load(tmp_path / "p.vnnlib", backend="torch").safe.options(certify=1.0)
    out = safe(N=model)
    assert out.loss.item() == pytest.approx(0.5, abs=1e-4)  # since y0 - y1 is 2 x0
    out.loss.backward()
    torch.optim.SGD(model.parameters(), 0.3).step()
    assert safe(N=model).proved


def test_records_and_whole_numbers():
    head = (
        "record R { a: real in [0, 1]\n b: int in [0, 3]\n c: onehot {u, v} }\n"
        "model N -> logits[3]\ninput x: R\nconstraint rule:\n"
    )
    model, x = mlp(), torch.tensor([[0.5, 1, 0, 1], [0.2, 3, 1, 0]])
    out = rule("forall z like x except b: N(z)[0] <= N(x)[0] - 5", head=head)(N=model, x=x)
    z = x[:, None].repeat(1, 4, 1)
    z[..., 1] = torch.arange(4)
    worst = model(z)[..., 0].amax(1) - model(x)[:, 0] + 5
    assert (worst <= out.loss).all() and (out.loss <= worst + 1).all()


def test_each_comma_separated_rule_has_its_own_verdict():
    model, own = mlp(), rule(f"({NEAR}N(z)[0] <= 9), ({NEAR.replace('z', 'w')}N(w)[0] >= 9)")
    out = own(N=model, **batch(model, 2))
    assert out.rules.satisfied.tolist() == [[True, False]] * 2
    assert (
        pickle.loads(pickle.dumps(own(N=model.requires_grad_(False), **batch(model)))).proved.sum()
        == 0
    )


@pytest.mark.parametrize("middle", [nn.ReLU(), nn.Tanh()])
def test_gradients_match_finite_differences(middle):
    model, own = mlp(middle).double(), rule(logic="product")
    data = batch(model, 2)

    def loss(x, eps, weight):
        def network(z):
            return model[1:](F.linear(z, weight, model[0].bias))

        return own(N=network, x=x, y=data["y"], eps=eps).loss

    leaves = [data["x"], torch.tensor(0.1).double(), model[0].weight.detach()]
    assert torch.autograd.gradcheck(loss, [x.requires_grad_() for x in leaves], fast_mode=True)
    out, gradients = own.value_and_grad(N=model, **data)
    (expected,) = torch.autograd.grad(loss(*leaves).sum(), data["x"])
    torch.testing.assert_close(gradients["x"], expected)
    assert not out.loss.requires_grad and model[0].weight.grad is None


def test_a_share_mixes_the_bound_with_the_adversary():
    model = mlp()
    found, mixed, bound = (
        rule().options(certify=share, seed=0)(N=model, **batch(model), eps=0.5)
        for share in (0, 0.25, 1)
    )
    torch.testing.assert_close(mixed.loss, 0.25 * bound.loss + 0.75 * found.loss)
    assert mixed.satisfied.equal(found.satisfied) and mixed.witness["z"].equal(found.witness["z"])
    assert mixed.proved.equal(bound.proved) and found.proved is None
    assert (bound.loss >= found.loss).all()


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = mlp(), 1.0
        self.register_buffer("shift", torch.zeros(3))

    def forward(self, x):
        return self.inner(x) * self.scale + self.shift


def stock():
    return mlp(nn.BatchNorm1d(8), nn.LeakyReLU(), nn.Dropout(), nn.Linear(8, 8), nn.Linear(8, 8))


def tied():
    model = stock()
    model[5].weight = model[4].weight
    return model


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (stock, lambda m: m[0].weight.data.neg_()),
        (stock, lambda m: setattr(m[0], "weight", nn.Parameter(torch.ones(8, 4)))),
        (stock, lambda m: setattr(m[2], "negative_slope", -2.0)),
        (stock, lambda m: m.train()(torch.randn(9, 4) * 9)),
        (stock, lambda m: m.__setitem__(2, nn.Tanh())),
        (stock, lambda m: m[0].register_forward_hook(lambda _, __, out: -out)),
        (stock, lambda m: m.double()),
        (tied, lambda m: setattr(m[5], "weight", nn.Parameter(torch.eye(8)))),
        (lambda: torch.jit.script(mlp()), lambda m: next(m.parameters()).data.neg_()),
        (Scaled, lambda m: setattr(m, "scale", -1.0)),
        (Scaled, lambda m: m.shift.add_(torch.arange(3))),
    ],
)
def test_a_bound_follows_the_model_in_eval_mode(make, change):
    model, own = make().eval(), rule(logic="product")
    data = batch(model)
    for _ in range(3):
        own(N=model, **data)
    change(model)
    data["x"] = data["x"].to(next(model.parameters()).dtype)
    state = {name: x.clone() for name, x in model.state_dict().items()}
    out = own(N=model.train(), **data, eps=0.0)
    assert all(x.training for x in model.modules())
    torch.testing.assert_close(model.state_dict(), state)
    expected = F.cross_entropy(model.eval()(data["x"]), data["y"], reduction="none")
    assert_same_with_gradients(out.loss, expected, model)


def test_plain_tensors_in_the_place_of_weights_are_read_on_each_step():
    model, data = mlp(), batch(mlp())
    for shift in (0.0, 1.0, 2.0):
        model[2]._parameters["bias"] = torch.tensor([shift, 0, 0])  # as `functional_call` does
        expected = F.cross_entropy(model(data["x"]), data["y"], reduction="none")
        found = rule(logic="product")(N=model, **data, eps=0.0).loss
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("make", [mlp, Scaled])
def test_params_and_batch_sizes_change_with_no_new_translation(make, monkeypatch):
    model, own = make(), rule(NEAR + "N(z)[0] <= N(x)[0] + eps - 9")
    for _ in range(2):
        own(N=model, **batch(model))
    monkeypatch.setattr(interval_pass.IntervalPass, "__init__", None)
    assert own(N=model, **batch(model, 3), eps=0.0).loss.tolist() == pytest.approx([9] * 3, 1e-4)
    assert (own(N=model, **batch(model, 5), eps=0.01).loss - 8.995).abs().max() < 0.005


def test_rounding_and_overflow_are_never_proved_away():
    model, own = nn.Sequential(nn.Linear(4, 3)), rule(NEAR + "N(z)[0] > 0.5")
    with torch.no_grad():
        model[0].weight[0], model[0].bias[0] = torch.tensor([1.0, 1, -1, 0]), 0
    x = torch.tensor([[1e8, 1, 1e8, 0], [1, 1, 1, 0], [torch.nan, 1, 1, 0]])
    assert own(N=model, x=x, eps=0.0).proved.tolist() == [False, True, False]
    with torch.no_grad():  # the real sum is far above 0, but a partial sum is not finite
        model[0].weight[0] = torch.tensor([-2e38, -2e38, 3e38, 3e38])
    assert not own(N=model, x=torch.ones(1, 4), eps=0.0).proved


def test_an_empty_domain_and_an_empty_batch():
    model = mlp()
    with pytest.warns(UserWarning, match="no point meets"):
        out = rule()(N=model, **batch(model), eps=-1.0)
    assert out.empty.all() and not out.loss.any()
    assert rule()(N=model, **batch(model, 0)).proved.shape == (0,)


@pytest.mark.parametrize(
    ("body", "model", "reason"),
    [
        (ROBUST, lambda z: z[:, :3].cumprod(1), "no bounds for the operation aten.cumprod"),
        (ROBUST, lambda z: z[:, :3] if z.sum() > 0 else z[:, 1:], "cannot be traced"),
        (ROBUST, lambda z: (z - z.mean(0))[:, :3], "the rest of its batch"),
        ("forall z[4]: z >= x -> N(z)[0] <= 1", mlp(), "the region of z has an open side"),
    ],
)
def test_what_cannot_be_bounded_is_an_error(body, model, reason):
    with pytest.raises(ValueError, match=f"cannot be trained with `certify`, since .*{reason}"):
        rule(body)(N=model, **batch(mlp()))


def test_autocast_is_an_error():
    with torch.autocast("cpu"), pytest.raises(ValueError, match="autocast"):
        rule()(N=mlp(), x=torch.ones(1, 4), y=torch.zeros(1).long())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_gives_the_bounds_of_the_cpu():
    model, own = stock().eval(), rule(backend="auto")
    expected, data = own(N=model, **batch(model)).loss, batch(model)
    out = own(N=model.cuda(), **{name: x.cuda() for name, x in data.items()})
    torch.testing.assert_close(out.loss.cpu(), expected, atol=1e-3, rtol=1e-3)
