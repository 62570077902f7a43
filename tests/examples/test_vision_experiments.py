"""Each experiment on images and graphs runs on generated data, and its report makes sense."""

import importlib
import json

import pytest
import torch
from PIL import Image

from helpers import EXAMPLES


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture
def run(tmp_path):
    def scores(script, options=""):
        path = tmp_path / "report.json"
        fixed = ["--scale", "smoke", "--seeds", "1", "--report", str(path)]
        importlib.import_module(script).main([*fixed, *options.split()])
        return {name: runs[0]["test"] for name, runs in json.loads(path.read_text()).items()}

    return scores


def test_groups_makes_the_network_sure_of_a_group(run):
    found = run("groups", "--semantic-weight 3")
    assert found["rule"]["satisfied"] > found["baseline"]["satisfied"]
    assert found["semantic"]["satisfied"] > found["baseline"]["satisfied"] + 0.1


@pytest.mark.parametrize("digits", [1, 4])
def test_digits_are_learned_from_sums_alone(run, digits):
    found = run("addition", f"--digits {digits} --only baseline rule")
    assert found["baseline"]["digit_accuracy"] < 0.4
    assert found["rule"]["digit_accuracy"] > 0.9


def test_training_on_bounds_proves_most_images(run):
    found = run("certified_mnist", "--only radius-0.1")["radius-0.1"]
    assert 0.7 < found["proved"] <= found["accuracy"]


def test_a_hierarchy_is_broken_less_after_training_and_never_after_decoding(run):
    found = run("hierarchy", "--weight 3")
    assert found["baseline"]["violated"] > 0.3
    assert found["semantic"]["violated"] < found["baseline"]["violated"] / 2
    assert found["product"]["violated"] < found["baseline"]["violated"]
    assert found["semantic-label"]["decoded_coarse"] > found["baseline"]["decoded_coarse"] + 0.3
    assert all(scores["decoded_violated"] == 0 for scores in found.values())


def test_shortest_paths_are_learned_with_no_labels(run):
    found = run("shortest_paths", "--only constant passing-qll --steps 80")
    assert found["constant"]["mse"] > 0.4
    assert found["passing-qll"]["mse"] < found["constant"]["mse"] / 4


def test_the_mlp_for_shortest_paths_learns_from_either_teacher(run):
    untrained = run("shortest_paths", "--only mlp-dl2 --steps 1 --mlp-rate 0")["mlp-dl2"]["mse"]
    found = run("shortest_paths", "--only mlp-supervised mlp-dl2 --steps 60 --mlp-rate 0.02")
    assert found["mlp-supervised"]["mse"] < found["mlp-dl2"]["mse"] < 0.9 * untrained


def test_flux_error_falls(run):
    found = run("flux")
    assert found["rule"]["flux_error"] < found["baseline"]["flux_error"] / 2


@pytest.mark.parametrize("operation", ["sum", "product"])
def test_the_operator_learns_from_the_rule_alone(run, operation):
    found = run("digit_arithmetic", f"--operation {operation}")
    # The rule is the operator's only teacher, and no constant answer is right over 27% of the time.
    assert found["rule"]["accuracy"] > 0.6
    assert found["rule"]["accuracy"] > found["supervised"]["accuracy"] - 0.3


def test_the_two_attacks_on_robustness_agree(run):
    pytest.importorskip("art")
    for scores in run("robustness", "--only baseline by-hand product").values():
        assert scores["accuracy"] >= scores["satisfied"] >= scores["survives_both"] > 0
        assert scores["survives_apgd"] == pytest.approx(scores["satisfied"], abs=0.2)


def test_the_rule_alone_teaches_robustness(run, rules_alone):
    pytest.importorskip("art")
    found = run("robustness", "--only baseline product --steps 30")
    assert found["product"]["satisfied"] > found["baseline"]["satisfied"] + 0.4


@pytest.mark.parametrize(
    ("cell", "params"),  # so strict that a briefly trained network breaks the rule
    [
        ("fashion robustness_t --weight 30", {"eps1": 30, "eps2": 0.01}),
        ("mnist lipschitz_t --weight 30", {"L": 0.01}),
        ("fashion lipschitz_g --weight 30", {"L": 0.01}),
        ("cifar10 similarity_g", {}),
        ("mnist segment_g --weight 0.3", {}),
    ],
)
def test_a_supervised_constraint_is_met_more_often_after_training(run, cell, params, monkeypatch):
    dataset, name, *_ = cell.split()
    for param, value in params.items():
        monkeypatch.setitem(
            importlib.import_module("supervised").CELLS[dataset][name][0], param, value
        )
    found = run("supervised", cell)
    assert found["rule"]["satisfied"] > found["baseline"]["satisfied"] + 0.25
    assert found["baseline"]["accuracy"] > 0.15


@pytest.mark.parametrize("cell", ["mnist robustness_g --epochs 12", "cifar10 similarity_t"])
def test_a_constraint_that_reads_the_label_teaches_on_its_own(run, cell, rules_alone, monkeypatch):
    monkeypatch.setitem(importlib.import_module("supervised").GREY["robustness_g"][0], "eps", 0.05)
    found = run("supervised", cell)
    assert found["rule"]["satisfied"] > found["baseline"]["satisfied"] + 0.15


def test_a_cell_that_the_paper_lacks_is_refused(run, capsys):
    with pytest.raises(SystemExit):
        run("supervised", "mnist similarity_t")
    assert "mnist has only" in capsys.readouterr().err


def test_jitter_moves_each_image_on_its_own():
    dots = torch.zeros(200, 1, 7, 7)
    dots[:, 0, 3, 3] = 1
    moved = importlib.import_module("common.jitter").jitter(dots, 1, flip=True)
    assert moved.sum() == moved[:, 0, 2:5, 2:5].sum() == 200
    assert len(moved.unique(dim=0)) == 9


def test_curves_are_drawn_side_by_side(tmp_path):
    pytest.importorskip("matplotlib")
    curve = [{"step": step, "f1": step / 4, "satisfied": 0.5} for step in (1, 2)]
    report, image = tmp_path / "report.json", tmp_path / "curves.png"
    report.write_text(json.dumps({"rule": [{"curve": curve}] * 2, "constant": [{"curve": []}]}))
    importlib.import_module("common.curves").main([str(report), f"{report}:rule", "-o", str(image)])
    with Image.open(image) as drawn:
        assert drawn.width > drawn.height
