"""Every feature on rules that nothing was tuned on, small and large, from Python and as a command.

There is no peer here. The tables are for finding a feature or a format that falls out of line.
"""

import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import torch
from PIL import Image
from torch import Tensor, nn

import dl2c
from benchmarks.timing import Job, race, seconds

SENSORS = """
model N -> logits[6]  input x: real[48]  input y: int
def near(z): normInf(z - x) <= 0.02
constraint calm: forall z like x: near(z) -> class(N(z)) = y
constraint faulty: forall z like x in [-3, 3]: count(z != x) <= 2 -> class(N(z)) = y
constraint drifting: forall d[] in [-0.1, 0.1]: class(N(x + d)) = y
constraint graded: all(sort(N(x).p)[1:] >= 1.1 * sort(N(x).p)[:-1]), y >= 3 -> sum(N(x).p[3:]) > 0.8
constraint gentle: norm2(grad(N(x)[0], x)) <= 0.1
constraint shares: sum(N(x)) = 1, N(x) >= 0, N(x)[0] + N(x)[1] <= 2 * N(x)[5]
augment alarm strength 2: x[0] > 1 -> class(N(x)) = 5
"""
SHIFTS = """
model N -> multilabel[6]  input x: real[48]
constraint roster using semantic: count(N(x)) in [2, 3], all(N(x)[:-1] -> not N(x)[1:])
"""
ORCHARD = """
record Tree { age: int in [1, 80]  height: real in [0, 30]  soil: onehot {clay, loam, sand} }
model N -> real  input x: Tree
constraint taller: forall z like x except height: z.height >= x.height -> N(z) >= N(x) - 0.2
"""
LEAVES = """
model N -> logits[3]  input x: real[3, 24, 24]  input y: int
constraint lit: forall g[] in [0.9, 1.1]: class(N(g * x)) = y
"""
QUERIES = {
    "query, with an answer": "find z[48] where z in [-3, 3], class(N(z)) = 4, sum(z) <= -9",
    "query, proved to have none": "find z[48] where z in [0, 0.01], N(z)[0] >= 9",
}
SMALL, LARGE = 64, 8192


class SensorNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(48, 96), nn.Linear(96, 96), nn.Linear(96, 6)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.first(x.view(-1, 48)).relu()
        return self.last(hidden + self.inner(hidden).tanh())


def samples(model: nn.Module, count: int) -> dict[str, Tensor]:
    x = torch.randn(count, 48).clamp(-3, 3)
    return {"x": x, "y": model(x).argmax(1)}


def calls(model: nn.Module, count: int) -> dict[str, Job]:
    spec, roster = dl2c.compile(SENSORS), dl2c.compile(SHIFTS).roster
    data, augmented = samples(model, count), SensorNet()
    spec.alarm.attach(augmented)

    def step(rule: Any, **given: Tensor) -> Job:
        return lambda: rule(N=model, **(given or data)).loss.sum().backward()

    return {
        "the model alone, with its gradient": lambda: model(data["x"]).sum().backward(),
        "a loss with `sort`": step(spec.graded),
        "a loss with `grad`": step(spec.gentle),
        "the semantic loss": step(roster, x=data["x"]),
        "an `augment`": lambda: augmented(data["x"]).sum().backward(),
        "a search in a box": step(spec.calm),
        "a search over 2 of 48 elements": step(spec.faulty),
        "a search over one number": step(spec.drifting),
        "`certify`": step(spec.calm.options(certify=1.0)),
        "`decode`": partial(roster.decode, N=model, x=data["x"]),
        "`project`": partial(spec.shares.project, N=model, **data),
        "`prove`, for 5 s at most": partial(
            spec.drifting.options(timeout=5).prove, N=model, **data
        ),
        "`audit`": partial(dl2c.audit, spec.calm, data, N=model, progress=False),
    }


def from_python(model: nn.Module) -> None:
    print(f"\n{'From Python':<40}{'first call':>12}{SMALL:>10,} samples{LARGE:>10,} samples")
    small, large = calls(model, SMALL), calls(model, LARGE)
    for name, job in small.items():
        (first, short), (_, long) = (race({name: x}, 3)[name] for x in (job, large[name]))
        print(f"  {name:<38}{first:>10.2f} s{short * 1e3:>15.2f} ms{long * 1e3:>15.1f} ms")
    for name, text in QUERIES.items():
        first, short = race({name: partial(dl2c.query, text, {"N": model}, seed=0)}, 3)[name]
        print(f"  {name:<38}{first:>10.2f} s{short * 1e3:>15.2f} ms")


def save_models(model: nn.Module, folder: Path) -> None:
    def exported(name: str, net: nn.Module, *shape: int, is_fixed: bool = False) -> None:
        sizes = None if is_fixed else [{0: torch.export.Dim.DYNAMIC}]
        program = torch.export.export(net.eval(), (torch.zeros(shape),), dynamic_shapes=sizes)
        torch.export.save(program, folder / f"{name}.pt2")

    exported("any_batch", model, 2, 48)
    for batch in (1, 32):
        exported(f"batch_{batch}", model, batch, 48, is_fixed=True)
        with warnings.catch_warnings(action="ignore"):
            path, zeros = folder / f"batch_{batch}.onnx", (torch.zeros(batch, 48),)
            torch.onnx.export(model, zeros, path, dynamo=False)
    exported("orchard", nn.Sequential(nn.Linear(5, 32), nn.Tanh(), nn.Linear(32, 1)), 2, 5)
    layers = nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Flatten(), nn.Linear(968, 3)
    exported("leaves", nn.Sequential(*layers), 2, 3, 24, 24)


def save_data(model: nn.Module, folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    arrays: Any = {name: x.numpy() for name, x in samples(model, count).items()}
    np.savez(folder / f"{count}.npz", **arrays)
    columns = {"age": random.integers(1, 80, count), "height": random.uniform(0, 30, count)}
    trees = pandas.DataFrame(columns | {"soil": random.choice(["clay", "loam", "sand"], count)})
    trees.to_csv(folder / f"{count}.csv", index=False)
    trees.to_parquet(folder / f"{count}.parquet")
    for index in range(count // 4):
        (place := folder / str(count) / "abc"[index % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 255, (24, 24, 3), np.uint8)).save(place / f"{index}.png")


def as_commands(model: nn.Module, folder: Path) -> None:
    texts = {"sensors": SENSORS, "orchard": ORCHARD, "leaves": LEAVES}
    for name, text in (texts | dict(zip(("found", "none"), QUERIES.values(), strict=True))).items():
        (folder / f"{name}.dl2").write_text(text)
    save_models(model, folder)
    for count in (SMALL, LARGE):
        save_data(model, folder, count)

    def timed(*arguments: str) -> float:
        run: Callable[..., Any] = partial(subprocess.run, cwd=folder, capture_output=True)
        done = []
        spent = seconds(lambda: done.append(run([sys.executable, *arguments], text=True)))
        assert done[0].returncode in (0, 1) and "error" not in done[0].stderr, done[0].stderr
        return spent

    print(f"\n{'As a command':<70}{SMALL:>6,} samples{LARGE:>8,} samples")
    print(f"  {'importing torch alone':<68}{timed('-c', 'import torch'):>12.2f} s")
    files = ["any_batch.pt2", "batch_1.pt2", "batch_32.pt2", "batch_1.onnx", "batch_32.onnx"]
    for line in (
        "check sensors.dl2",
        "compile sensors.dl2",
        *(f"query {name}.dl2 --bind N={x}" for name in ("found", "none") for x in files[::3]),
        *(f"audit sensors.dl2 --rule calm --bind N={x} --data {{}}.npz" for x in files),
        "audit sensors.dl2 --rule calm --bind N=any_batch.pt2 --data {}.npz -o out{}",
        "audit orchard.dl2 --bind N=orchard.pt2 --data {}.csv",
        "audit orchard.dl2 --bind N=orchard.pt2 --data {}.parquet",
        "audit leaves.dl2 --bind N=leaves.pt2 --pixel-max 1 --data {}",
    ):
        counts = (SMALL, LARGE) if "{}" in line else (0,)
        times = [timed("-m", "dl2c", *line.replace("{}", str(n)).split()) for n in counts]
        label = line.replace("--bind N=", "").replace("--rule calm ", "").replace("{}", "*")
        print(f"  {label:<66}" + "".join(f"{x:>14.2f} s" for x in times), flush=True)


def main() -> None:
    model = SensorNet().eval()
    from_python(model)
    with tempfile.TemporaryDirectory() as folder:
        as_commands(model, Path(folder))
