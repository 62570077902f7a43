"""Proofs of VNN-COMP's properties and of tabular rules, beside Marabou if it is installed.

    python -m benchmarks.proofs tabular
    python -m benchmarks.proofs FOLDER [--timeout 60] [--every 1] [--marabou] [--true-only]

FOLDER has an `instances.csv` with the columns onnx, vnnlib and verdict. A time is that of a whole
query, from reading the property to its verdict. Loading the network and imports are left out.
"""

import argparse
import csv
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import dl2c
from benchmarks.vnncomp import is_witness, load_model, unpacked

TABULAR = """
record Row {
  income: real in [0, 5]   age: real in [0, 5]   debt: real in [0, 5]   term: real in [0, 5]
  tenure: real in [0, 5]   savings: real in [0, 5]   sex: {female, male}
  region: onehot {north, south, west}
}
model N -> logits[1]
input x: Row
constraint rising:
  forall z like x except income: z.income >= x.income -> N(z).p >= N(x).p - 0.001
constraint fair: forall z like x except {sex, region}: abs(N(z).p - N(x).p) <= 0.05
constraint fair_at_any_age: forall z like x except {sex, age}: abs(N(z).p - N(x).p) <= 0.2
"""


def with_dl2c(network: Path, path: Path, timeout: float) -> str:
    answer = dl2c.query(path, {"N": load_model(network)}, timeout=timeout, seed=0)
    if answer.found:
        return "sat" if is_witness(network, path, answer.values["X"]) else "a false witness"
    return "unsat" if answer.proved else "undecided"


def with_marabou(network: Path, path: Path, timeout: float) -> str:
    from maraboupy import Marabou

    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "net.onnx"), Path(folder, "property.vnnlib")
        for target, source in zip(plain, (network, path), strict=True):
            target.write_bytes(unpacked(source))
        options = Marabou.createOptions(timeoutInSeconds=round(timeout), verbosity=0)
        model = Marabou.read_onnx(str(plain[0]))
        verdict = model.solve(propertyFilename=str(plain[1]), options=options, verbose=False)[0]
    return verdict if verdict in ("sat", "unsat") else "undecided"


def properties(folder: Path, options: argparse.Namespace) -> None:
    with (folder / "instances.csv").open(newline="") as file:
        rows = [x for x in csv.DictReader(file) if x["verdict"] == "unsat" or not options.true_only]
    rows = rows[options.first :: options.every]
    for row in rows:
        load_model(folder / row["onnx"])
    dl2c.query("find z[] where z in [0, 1], z * z > 2")  # which imports the prover
    tools = {"dl2c": with_dl2c} | ({"Marabou": with_marabou} if options.marabou else {})
    for name, decide in tools.items():
        results = []
        for row in rows:
            began = time.perf_counter(), time.process_time()
            verdict = decide(folder / row["onnx"], folder / row["vnnlib"], options.timeout)
            seconds, cpu = time.perf_counter() - began[0], time.process_time() - began[1]
            results.append((verdict, seconds, cpu))
            is_wrong = verdict != "undecided" and row["verdict"] not in (verdict, "unknown")
            if is_wrong or seconds > options.timeout / 30:
                mark = f"WRONG, it is {row['verdict']}" * is_wrong
                print(
                    f"    {row['onnx']} {row['vnnlib']} {verdict} {seconds:.1f} s {mark}",
                    flush=True,
                )
        for kind, verb in (("unsat", "proved"), ("sat", "refuted")):
            known = sum(row["verdict"] == kind for row in rows)
            if own := [(seconds, cpu) for verdict, seconds, cpu in results if verdict == kind]:
                times, cpus = map(sorted, zip(*own, strict=True))
                print(
                    f"{folder.name}, {name}: {len(own)} {verb} of {known} known, "
                    f"{sum(x <= 10 for x in times)} within 10 s, "
                    f"median {statistics.median(times):.3f} s, slowest {times[-1]:.2f} s, "
                    f"{sum(cpus):.1f} CPU s in all and {sum(cpus[:-2]):.1f} without the slowest two"
                )


def tabular() -> None:
    """A network with two layers of 64, on 1,000 new rows of the kind that it was trained on."""
    torch.manual_seed(0)
    regions = nn.functional.one_hot(torch.randint(3, [5000]))
    rows = torch.cat([5 * torch.rand(5000, 6), torch.randint(2, [5000, 1]), regions], 1)
    scores = 2 * rows[:, 0].sqrt() - rows[:, 2] + 0.3 * rows[:, 5] * rows[:, 3].sin() - 0.5
    labels = torch.bernoulli(scores.sigmoid())[:, None]
    spec = dl2c.compile(TABULAR)
    for activation in (nn.ReLU, nn.Tanh):
        hidden = nn.Linear(10, 64), activation(), nn.Linear(64, 64), activation()
        model = nn.Sequential(*hidden, nn.Linear(64, 1))
        optimiser = torch.optim.Adam(model.parameters(), 3e-3)
        for batch in torch.randint(4000, [800, 128]):
            optimiser.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(
                model(rows[batch]), labels[batch]
            ).backward()
            optimiser.step()
        for rule in (spec.rising, spec.fair, spec.fair_at_any_age):
            proof = rule.options(timeout=10, seed=0).prove(N=model, x=rows[4000:])
            print(f"{activation.__name__}, {rule.name}: {proof} in {proof.seconds:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="or the word tabular")
    parser.add_argument("--timeout", type=float, default=60)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="takes only every nth instance")
    parser.add_argument("--marabou", action="store_true")
    parser.add_argument("--true-only", action="store_true")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__} on {torch.get_num_threads()} CPU threads")
    tabular() if str(arguments.folder) == "tabular" else properties(arguments.folder, arguments)
