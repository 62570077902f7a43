"""A search never changes a bound module, and puts back one that hides behind a function."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from helpers import identity, rule, tensor

DECLARATIONS = "model N -> logits[3] input x: real[8] input y: int"
ROBUST = "forall z[8]: normInf(z - x) <= 0.1 -> class(N(z)) = y"
BOUND_OR_HIDDEN = pytest.mark.parametrize(
    "wrap", [identity, lambda net: lambda x: net(x)], ids=["module", "closure"]
)


def batch():
    return {"x": torch.rand(6, 8), "y": torch.randint(0, 3, [6])}


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))


def is_training(net):
    return all(x.training for x in net.modules()) and all(x.requires_grad for x in net.parameters())


def test_a_bound_module_does_not_change_even_for_a_moment():
    net, seen = layers(), []
    net[2].register_forward_hook(lambda own, *_: seen.append((own.training, is_training(net))))
    rule(DECLARATIONS, ROBUST).options(steps=2)(N=net, **batch())
    assert seen == [(False, True)] * 3 + [(True, True)]


@BOUND_OR_HIDDEN
def test_threads_share_a_model(wrap):
    net, c, given = layers(), rule(DECLARATIONS, ROBUST).options(steps=2), batch()
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: c(N=wrap(net), **given).loss.requires_grad, range(60)))
    assert is_training(net)


def test_ctrl_c_at_any_line_leaves_a_hidden_module_as_it_was():
    net, c, given = layers(), rule(DECLARATIONS, ROBUST).options(steps=0), batch()
    net[2], state = nn.Dropout(), dict(vars(net))
    for stop in range(0, 100_000, 3):
        left = [stop]

        def interrupt(frame, event, argument, left=left):
            if frame.f_code.co_filename.endswith(("isolation.py", "copies.py")):
                # Python looks for signals at calls and loops, never as a `with` takes its exit.
                left[0] -= event == "call"
                if left[0] < 0:
                    raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            c(N=lambda x: net(x), **given)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert is_training(net) and vars(net) == state and torch.is_grad_enabled()
        if left[0] >= 0:
            break
    assert stop > 20


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.cache = nn.Linear(8, 3), {}

    def forward(self, x):
        bias = self.body.bias + 1
        return self.body(x) + (bias if self.training else self.cache.setdefault("bias", bias))


@BOUND_OR_HIDDEN
def test_what_a_model_caches_in_eval_mode_does_not_stay(wrap):
    net = Cached()
    rule(DECLARATIONS, ROBUST)(N=wrap(net), **batch())
    assert not net.cache


def test_a_model_that_writes_to_its_argument_changes_nothing():
    x, declarations = tensor([255]), "model N -> real[1] input x: real[1]"
    assert rule(declarations, "N(x) < x")(N=lambda z: z.div_(255), x=x).satisfied and x == 255
    out = rule(declarations, "forall z[1] in [0, 255]: N(z) <= 0.9")(N=lambda z: z.div_(255))
    assert not out.satisfied and out.witness["z"] == 255


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.LSTM(1, 4, 2, batch_first=True, dropout=0.5), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.cell(x[:, :, None])[0][:, -1])


class Tapped(nn.Module):
    """Its hooks pass values to its forward pass, through attributes and a shared list."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.taps = layers(), nn.Linear(8, 3), {}
        stash = self.stash = self.body.stash = []
        self.body[0].register_forward_hook(lambda *given: self.taps.update(first=given[2]))
        self.body[2].register_forward_hook(lambda *given: stash.append(given[2]))

    def forward(self, x):
        return self.body(x) + self.head(self.taps.pop("first") + self.body.stash.pop())


@BOUND_OR_HIDDEN
def test_hooks_that_close_over_the_model_reach_its_copy(wrap):
    net, given = Tapped().eval(), batch()
    out = rule(DECLARATIONS, ROBUST.replace("0.1", "3"))(N=wrap(net), **given)
    assert not out.satisfied.any() and not net.taps and not net.stash


def with_method():
    net = layers()
    net.forward = net.forward  # as libraries that wrap a forward pass leave it
    return net


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        Recurrent,
        with_method,
        lambda: torch.jit.script(layers()),
        lambda: torch.compile(layers(), backend="eager"),
        lambda: nn.Sequential(nn.utils.weight_norm(nn.Linear(8, 3)), nn.Dropout()),
        lambda: nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(8, 3)), nn.Dropout()
        ),
    ],
)
def test_any_module_is_searched_in_eval_mode(build):
    net, c, given = build(), rule(DECLARATIONS, ROBUST).options(seed=0), batch()
    before = copy.deepcopy(net.state_dict())
    expected = c(N=net.eval(), **given).witness["z"]
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(c(N=net.train(), **given).witness["z"], expected) and is_training(net)


def test_a_lazy_module_is_set_up_by_its_first_search():
    net = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3))
    rule(DECLARATIONS, ROBUST)(N=net, **batch())
    assert net[0].in_features == 8 and net[1].num_batches_tracked == 1 and is_training(net)
