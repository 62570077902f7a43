"""The example of docs/experiments.md on a few rows, against a dense grid."""

import pandas as pd
import torch

import dl2c
from helpers import EXAMPLES


def test_its_verdicts_are_those_of_a_grid(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    import diabetes

    models, audit = [], dl2c.audit
    monkeypatch.setattr(dl2c, "audit", lambda *x, **k: models.append(k["N"]) or audit(*x, **k))
    trees, plain, trained = diabetes.main(tmp_path, rows=4).values()

    rows = pd.read_csv(tmp_path / "patients.csv").drop(columns="label")
    grid = rows.loc[rows.index.repeat(1001)].assign(bp=[50 + step / 10 for step in range(1001)] * 4)
    risks = [torch.tensor(models[0].predict_proba(grid)[:, 1])]
    risks += [model(torch.tensor(grid.values).float()).sigmoid() for model in models[1:]]
    falls = [x.view(4, -1).cummax(1).values - x.view(4, -1) for x in risks]
    holds = [(x.amax(1) <= 0.001).double().mean().item() for x in falls]
    assert [trees.satisfied, plain.proved, trained.proved] == holds
    assert trained.proved == 1 > trees.satisfied and trees.proved == 0
