"""Trains a network whose risk of diabetes never falls as blood pressure rises, and proves it.

It audits that network, a plain one and boosted trees on a CSV file of patients that none has seen.
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import dl2c
from dl2c.auditing import Findings

monotone = dl2c.load(Path(__file__).with_suffix(".dl2")).monotone


def network(x: Tensor, y: Tensor, weight: float, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    standardise = nn.BatchNorm1d(10, momentum=1, affine=False)
    model = nn.Sequential(standardise, nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))
    model(x)  # which sets the mean and the variance of each column
    optimiser = torch.optim.AdamW(model.eval().parameters(), 0.01, weight_decay=1)
    for _ in range(100):
        loss = nn.functional.binary_cross_entropy_with_logits(model(x)[:, 0], y)
        if weight:
            loss = loss + weight * monotone(N=model, x=x, slack=0).loss.mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model


def main(folder: Path, seed: int = 0, seconds: float = 300, rows: int = 111) -> dict[str, Findings]:
    patients, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    severe = (progression > progression.median()).astype(int)
    parts = train_test_split(patients, severe, test_size=rows, random_state=seed)
    train, test, known, unknown = parts
    folder.mkdir(parents=True, exist_ok=True)
    test.assign(label=unknown).to_csv(data := folder / "patients.csv", index=False)

    x, y = torch.tensor(train.values).float(), torch.tensor(known.values).float()
    models = {
        "trees": HistGradientBoostingClassifier(max_iter=30).fit(train, known),
        "plain": network(x, y, 0, seed),
        "with rule": network(x, y, 100, seed),
    }
    return {
        name: dl2c.audit(monotone, data, N=model, prove=seconds, output=folder / name)["monotone"]
        for name, model in models.items()
    }


if __name__ == "__main__":
    for name, found in main(Path("diabetes"), *map(int, sys.argv[1:])).items():
        print(name, found)
