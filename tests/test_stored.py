"""What users stored with a released dl2c opens whole. That release wrote the files in stored/."""

import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import dl2c
from dl2c.frontend import EDITION
from helpers import tensor

STORED = Path(__file__).parent / "stored"
X, Y = tensor([0.6, 0.6], [2, -1]), torch.tensor([1, 0])


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Identity()

    def forward(self, x):
        return {"logits": x, "value": 100 * self.value(x)}


@pytest.fixture(scope="module")
def module():
    names = {}
    exec((STORED / "format_2.py.txt").read_text(encoding="utf-8"), names)
    return names


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((STORED / "format_2.pickle").read_bytes())


@pytest.mark.parametrize(
    ("name", "loss_as_released"),
    [
        ("pair", [0, 2]),
        ("between", [0, 0]),
        ("largest", [0.2, 1]),
        ("wholes", [1.216, 0]),
        ("not_all", [0.0212158, 0]),
        ("submodule", [0, 1]),
        ("single", [1, 0]),
        ("robust", [0, 1.25]),
    ],
)
def test_a_stored_constraint_keeps_its_meaning(module, name, loss_as_released):
    for constraint in (module[name], pickle.loads(pickle.dumps(module[name].using("dl2")))):
        loss = constraint(x=X, y=Y, N=Critic()).loss
        torch.testing.assert_close(loss, tensor(*loss_as_released))


def test_a_stored_query_and_augment(module):
    answer = module["query"](M=nn.Identity())
    assert answer.found and answer.values["z"].max() >= 0.9
    with module["lift"].attach(model := nn.Identity()):
        assert model(tensor([1, 0])).tolist() == [[1, 2]]


def test_the_same_text_is_refused_as_a_new_spec(module):
    with pytest.raises(dl2c.SpecError, match="two readings"):
        dl2c.compile(module["SPEC"])
    new = dl2c.compile("input x: real constraint c: x <= 0")
    assert new.OPTIONS["edition"] == EDITION
    with pytest.raises(dl2c.SpecError, match="two readings"):
        dl2c.recompile(module["SPEC"], **new.OPTIONS)
    with pytest.raises(ValueError, match="later release"):
        dl2c.recompile(new.SPEC, edition=EDITION + 1)


def test_wrong_results_of_the_first_edition_take_the_new_meaning():
    spec = "model N -> logits[1] input x: real[1] constraint c: N(input=x).p[0] >= 0.9"
    c = dl2c.recompile(spec, backend="torch", logic=None, dialect=None)["c"]
    assert c(N=nn.Identity(), x=tensor([-9], [9])).satisfied.tolist() == [False, True]


def test_pickled_constraints_keep_their_options_and_logic(pickled):
    state = pickled["constraint"].__getstate__()
    assert (state["steps"], state["restarts"], state["seed"]) == (7, 2, 3)
    torch.testing.assert_close(pickled["constraint"](N=nn.Identity(), x=X).loss, tensor(0, 1.25))
    torch.testing.assert_close(pickled["refused"](x=X).loss, tensor(1.6, 0.3752), atol=1e-4, rtol=0)


def test_pickled_queries_run(pickled):
    assert pickled["query"].__getstate__()["timeout"] == 9
    assert all(pickled[name](M=nn.Identity()).found for name in ("query", "late"))
    assert pickled["answer"].found and pickled["answer"].values["z"].max() >= 0.9


def test_the_stored_default_solver_becomes_auto_and_a_chosen_one_stays():
    query = dl2c.compile("find z[] where z > 0").query
    as_released = {"timeout": 9, "seed": 1, "solver": "lbfgsb", "device": None, "progress": None}
    query.__setstate__(as_released)
    assert query.__getstate__()["solver"] == "auto"
    chosen = pickle.loads(pickle.dumps(query.options(solver="lbfgsb")))
    assert chosen.__getstate__()["solver"] == "lbfgsb"


def test_a_pickled_model_keeps_its_augment(pickled):
    assert pickled["model"](tensor([1, 0], [-1, 0])).tolist() == [[1, 2], [-1, 0]]


def test_a_pickled_result_and_tally(pickled):
    result = pickled["result"]
    assert result.satisfied.tolist() == [False, True] and not result.empty.any()
    assert result.rules.fired.tolist() == [[True, True], [False, True]]
    fresh = pickled["refused"].violations()
    fresh.update(result)
    assert pickled["tally"].compute() == fresh.compute()


def test_the_state_of_a_weight():
    weight = dl2c.AutoWeight()
    weight.load_state_dict(torch.load(STORED / "format_2_weight.pt"))
    assert weight.value.item() == pytest.approx(0.3356, abs=1e-4)
