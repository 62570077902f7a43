"""The page, the JSON and the list of violations show what happened, and keep text as text."""

import base64
import csv
import hashlib
import io
import json
import pickle
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LinearRegression
from torch import nn

import dl2c
from helpers import identity

pytestmark = pytest.mark.filterwarnings("ignore::dl2c.SpecWarning")

HOSTILE = "=1+1<script>{0}$x$</script>"
SPEC = f"""
record Row {{ debt: real in [-9, 9]  kind: {{plain, "{HOSTILE}"}} }}
model N -> logits  input x: Row  input note: any  labels refused, granted  # </pre><script>
constraint fair: forall z like x except kind: class(N(z)) = class(N(x))
model M -> real  constraint short: M(note) < 9
"""
RULES = dl2c.compile(SPEC, backend="torch")
DEBTS = [-0.5, 3, -0.25, -4, -0.1] * 4
FRAME = pd.DataFrame({"debt": DEBTS, "kind": "plain", "note": [HOSTILE, *"a" * 19]})
MODELS = {"N": lambda x: x.sum(1), "M": lambda notes: torch.tensor([1.0 * len(x) for x in notes])}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.images = set(), "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            content = base64.b64decode(
                dict(attributes)["src"].removeprefix("data:image/png;base64,")
            )
            self.images.append(np.asarray(Image.open(io.BytesIO(content))))

    def handle_data(self, data):
        self.text += data


def listed(folder):
    with (folder / "violations.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_three_files(tmp_path):
    FRAME.to_csv(data := tmp_path / "rows.csv", index=False)
    report = dl2c.audit(RULES, data, MODELS, output=tmp_path / "out", batch_size=7, seed=5)

    rows = listed(tmp_path / "out")
    unfair = [row for row in rows if row["constraint name"] == "fair"]
    assert [int(row["sample index"]) for row in unfair] == [
        i for i, x in enumerate(DEBTS) if -1 < x < 0
    ]
    assert [unfair[1][key] for key in ("sample origin", "x.kind", "z.debt", "z.kind")] == [
        "row 4",
        "plain",
        "-0.25",
        f"'{HOSTILE}",
    ]
    assert [row["note"] for row in rows if row not in unfair] == [f"'{HOSTILE}"]

    figures = json.loads((tmp_path / "out/audit.json").read_text())
    assert (figures["format"], figures["seed"], figures["spec"]) == (2, 5, SPEC)
    assert figures["version"] == dl2c.__version__
    assert figures["data"]["file_sha256"] == hashlib.sha256(data.read_bytes()).hexdigest()
    worst = figures["constraints"]["fair"]["worst"][0]
    assert worst["changes"] == [{"name": "z.kind", "before": "plain", "after": HOSTILE}]
    debt = torch.tensor(DEBTS[worst["index"]], dtype=torch.float64)
    assert [(x["when"], x["output"]) for x in worst["outputs"]] == [
        ("before", f"probability {debt.sigmoid():.6g}, so refused"),
        ("after", f"probability {(debt + 1).sigmoid():.6g}, so granted"),
    ]

    for html in ((tmp_path / "out/audit.html").read_text(), report._repr_html_()):
        page = Page(html)
        assert "script" not in page.tags and not re.search("https?:|href|url\\(", html)
        assert f"plain → {HOSTILE}" in page.text and SPEC in page.text
        assert re.search(r"short20\s*5.0%\s+95.0%\s+0.0%", page.text)
    assert (
        repr(report["short"])
        == "<findings on 20 samples: 5.0% refuted, 95.0% proved, 0.0% undecided>"
    )
    assert pickle.loads(pickle.dumps(report)).html() == report.html()


def test_a_rule_with_no_search_is_proved_beside_one_with():
    text = "input x: real def d(v): forall z[] in [0, 1]: z < v constraint c: x < 3, d(x)"
    found = dl2c.audit(dl2c.compile(text, backend="torch"), torch.arange(4.0))["c"]
    assert found.verdicts(found.violations.rules[0]) == (0.25, 0.75, 0)
    assert found.unsearched == {"x < 3"}


def test_an_image_is_shown_as_the_model_saw_it(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(12, 12), dtype=np.uint8)
    (tmp_path / "set").mkdir()
    Image.fromarray(pixels).save(tmp_path / "set/<b>.png")
    rules = dl2c.compile(
        "model N -> real  input x: real[1, 12, 12]\n"
        "constraint turned: forall a[] in [90, 90], s[] in [1, 1]: N(zoom(rotate(x, a), s)) < 0\n"
        "constraint near: forall z like x: normInf(z - x) <= 0.5 -> N(z) < 0",
        backend="torch",
    )
    report = dl2c.audit(
        rules, tmp_path / "set", N=lambda x: x.mean([1, 2, 3]), pixel_max=1, output=tmp_path / "out"
    )
    page = Page(report.html())
    assert (page.images[0] == pixels).all() and (page.images[1] == np.rot90(pixels)).all()
    assert "<b>.png" in page.text and report.exhibits("turned")[0].searched == {"a": "90", "s": "1"}
    turned, near = listed(tmp_path / "out")
    file, key = near["z"].split(":")
    change = np.load(tmp_path / "out" / file)[key][0] - pixels / 255
    assert turned["a"] == "90.0" and abs(change).max() < 0.50001


def test_hashes_follow_the_model_and_the_data_alone():
    rule = dl2c.compile("model N -> real input x: real[2] constraint c: N(x) < 9", backend="torch")
    x = torch.rand(9, 2)

    def hashes(model, data=x, **options):
        about = dl2c.audit(rule, data, N=model, **options).provenance
        return about["models"]["N"]["sha256"], about["data"]["sha256"]

    def network(seed, slope=0.1):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 1), nn.LeakyReLU(slope))

    def wrapped(model):
        return lambda x: model(x)

    def fitted(target):
        return LinearRegression().fit(x.numpy(), target)

    assert hashes(network(0)) == hashes(network(0).eval(), pd.DataFrame(x.numpy()), batch_size=2)
    makers = [
        *(lambda own=own: network(*own) for own in [(0,), (1,), (0, 0.2)]),
        *(lambda seed=seed: wrapped(network(seed)) for seed in (0, 1)),
        *(lambda place=place: fitted(x[:, place].numpy()) for place in (0, 1)),
    ]
    models = [hashes(make())[0] for make in makers]
    assert len(set(models) - {None}) == 7 and models == [hashes(make())[0] for make in makers]
    assert len({hashes(network(0), data)[1] for data in (x, x.flip(0), x[1:], x + 1e-6)}) == 4


def test_an_interrupted_audit_lists_the_batches_that_it_finished(tmp_path):
    def batches():
        yield torch.ones(3, 2)
        raise KeyboardInterrupt

    rule = dl2c.compile("model N -> real[2] input x: real[2] constraint c: N(x) < 0")
    with pytest.raises(KeyboardInterrupt):
        dl2c.audit(rule, batches(), N=identity, output=tmp_path)
    assert [row["x[1]"] for row in listed(tmp_path)] == ["1.0"] * 3
    assert "only part of the data" in (tmp_path / "audit.html").read_text()
