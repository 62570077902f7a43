"""Every container of a table, however it was saved, gives the rows that were put in."""

import gzip
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image

import dl2c

pytestmark = pytest.mark.filterwarnings("ignore::dl2c.SpecWarning")

RECORD = """
record Applicant {
  "net income": real in [0, 5000]  age: int in [18, 100]  sex: {male, female}
  region: onehot {north, south, None}
}
labels refused, granted
input x: Applicant  input y: int
"""
FRAME = pd.DataFrame(
    {
        "net income": [1200.5, 0.25, 5000],
        "age": [18, 64, 100],
        "sex": ["female", "male", "female"],
        "region": ["south", "None", "north"],
        "label": ["granted", "refused", "granted"],
    }
)
ROWS = {
    "x": [[1200.5, 18, 1, 0, 1, 0], [0.25, 64, 0, 0, 0, 1], [5000, 100, 1, 1, 0, 0]],
    "y": [1, 0, 1],
}
CLEAN = FRAME.to_csv(index=False)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@cache
def compiled(head, formula):
    return dl2c.compile(f"{head} constraint c: {formula}", backend="torch")


def read(data, head=RECORD, formula="sum(x) + y < -1e9", **options):
    """Returns the inputs as the rule sees them. Every row breaks it."""
    worst = dl2c.audit(compiled(head, formula), data, **options)["c"].worst
    rows = [own.inputs for own in sorted(worst, key=lambda own: own.index)]
    return {name: [row[name].tolist() for row in rows] for name in rows[0]}


def saved(content, name="t.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


GERMAN = FRAME.to_csv(index=False, sep=";", decimal=",")
FORMS = {
    "clean": lambda: saved(CLEAN),
    "gzip": lambda: saved(gzip.compress(CLEAN.encode()), "t.csv.gz"),
    "tabs": lambda: saved(FRAME.to_csv(sep="\t")),
    "decimal commas": lambda: saved(GERMAN.replace("1200", "1.200").replace("5000,0", "5.000")),
    "quoted commas": lambda: saved(FRAME.to_csv(decimal=",")),
    "thousands": lambda: saved(CLEAN.replace("1200.5", '"1,200.5"')),
    "excel": lambda: saved(
        "\ufeffAge, by region;;;;\r\n;;;;\r\n" + GERMAN.replace("\n", "\r\n\r\n")
    ),
    "case and spaces": lambda: saved(CLEAN.upper().replace("T I", "T_I").replace(",", " , ")),
    "order and extras": lambda: saved(FRAME.assign(note='a,"\nb').iloc[:, ::-1].to_csv()),
    "two files joined": lambda: saved(FRAME[:1].to_csv() + FRAME[1:].to_csv()),
    "indices": lambda: saved(
        FRAME.assign(sex=[1, 0, 1], region=[1.0, 2, 0], label=[1, 0, 1]).to_csv()
    ),
    "flags": lambda: saved(pd.get_dummies(FRAME, columns=["region"]).to_csv()),
    "all flags but one": lambda: pd.get_dummies(FRAME, columns=["region", "sex"], drop_first=True),
    "frame": lambda: FRAME.reindex([0, 7, 1, 2]).convert_dtypes(),
    "categoricals": lambda: FRAME.astype({"sex": "category", "net income": "float32"}),
    "pair": lambda: (FRAME.drop(columns="label"), FRAME.label),
    "parquet": lambda: FRAME.astype({"sex": "category"}).to_parquet("t.parquet") or "t.parquet",
    "arrow": lambda: pa.table(FRAME),
    "vectors": lambda: pa.table(ROWS),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_table_as_people_save_it(form):
    assert read(form(), batch_size=2) == ROWS


def test_hugging_face_data_sets():
    datasets = pytest.importorskip("datasets")
    # Its own indices for the sexes and the labels are not the spec's.
    data = datasets.Dataset.from_dict(FRAME.to_dict("list"))
    data = data.class_encode_column("sex").class_encode_column("label")
    data.save_to_disk("saved")
    for form in (data, data.with_format("torch"), data.to_iterable_dataset(), "saved"):
        assert read(form) == ROWS
    with pytest.raises(ValueError, match="has the splits test"):
        read(datasets.DatasetDict(test=data))
    images = [Image.new("L", (4 + level, 5), level) for level in (3, 9)]
    photos = datasets.Dataset.from_dict({"img": images, "label": [1, 0]})
    photos.to_parquet("photos.parquet")
    for form in (photos, "photos.parquet"):
        rows = read(form, "input x: real[1, 1, 2] input y: int", pixel_max=255)
        assert rows == {"x": [[[[3, 3]]], [[[9, 9]]]], "y": [1, 0]}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("64", "", "row 3, column 'age': the value is missing"),
        ("64", "NaN", "row 3, column 'age': the value is missing"),
        (",male", ",NA", "row 3, column 'sex': the value is missing"),
        ("64", "101", r"row 3, column 'age': .* in \[18, 100\], but it holds 101"),
        ("64", "64.5", "row 3, column 'age': .* whole number"),
        ("64", "6_4", "row 3, column 'age': '6_4' is not a number"),
        ("0.25", "inf", "row 3, column 'net income'"),
        ("0.25", '"0,25"', "row 3, column 'net income': .* decimal point"),
        ("0.25", "0,25", "row 3: it has 6 cells, but the header has 5"),
        ("north", "east", "row 4, column 'region': 'east' is none of the categories 'north'"),
        ("north", "3", "row 4, column 'region': '3' is none"),
        (",male", ",True", "row 3, column 'sex': 'True' is none"),
        ("refused", "maybe", "row 3, column 'label': 'maybe' is none of the classes"),
        ("age", "years", "no column for field `age`.* --field x.age=COLUMN"),
        ("sex", "age", "could each be 'age'"),
        ("north", '"north', "row 4: it is not CSV"),
        ("5000.0", "Total", "row 4, column 'net income'"),
        (CLEAN, "\n", "is empty"),
        (CLEAN, CLEAN.split()[0], "has no rows"),
        (CLEAN, CLEAN.replace(",", "\0,"), "not UTF-8"),
    ],
)
def test_a_fault_names_its_row_and_column(old, new, message):
    with pytest.raises(ValueError, match=message):
        read(saved(CLEAN.replace(old, new)))


def test_faults_in_frames():
    with pytest.raises(ValueError, match="row b, column 'age': the value is missing"):
        read(FRAME.assign(age=[20, None, 30]).convert_dtypes().set_axis([*"abc"]))
    with pytest.raises(ValueError, match=r"row 0, columns 'region_north', .* one must be 1"):
        read(pd.get_dummies(FRAME, columns=["region"]).assign(region_north=1))


def test_an_ambiguous_number_is_not_guessed():
    head, path = "input x: real input y: int", saved("x;y\n1.500;0\n12;1\n")
    with pytest.raises(ValueError, match=r"row 2, column 'x': '1.500' could be 1.5 or 1500"):
        read(path, head)
    assert [read(path, head, decimal=mark)["x"][0] for mark in ".,"] == [1.5, 1500]
    assert read(saved("x;y\n1.500;0\n0,5;1\n"), head)["x"] == [1500, 0.5]
    assert read(saved("x\n1,5\n2,25\n"), "input x: real", "x < 0")["x"] == [1.5, 2.25]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a,b,target\n1,2.5,1\n", {}),
        (",x1,id,x0,y\n0,2.5,9,1,1\n", {}),
        ("Title\n\na;b;Class\n1;2,5;1\n", {"labels": "class"}),
        ("b,c,a,k\n2.5,0,1,1\n", {"fields": {"x": "a,b", "y": "k"}}),
        ("1,2.5,1\n", {"labels": 2}),
        ("0,1,2\n1,2.5,1\n", {"labels": 2}),
    ],
)
def test_a_vector_with_no_record(text, options):
    assert read(saved(text), "input x: real[2] input y: int", **options) == {
        "x": [[1, 2.5]],
        "y": [1],
    }


def test_columns_are_not_guessed():
    with pytest.raises(ValueError, match="3 columns left for the 2 values"):
        read(saved("id,a,b,y\n1,2,3,0\n"), "input x: real[2] input y: int")
    assert read(FRAME.rename(columns={"age": "n"}), fields={"x.age": "n"}) == ROWS
    head, formula = "record R { v: real } input a, b, a2: R", "a.v + b.v + a2.v < 0"
    with pytest.raises(ValueError, match="would read the same columns"):
        read(saved("v\n1\n2\n"), head, formula)
    rows = read(saved("a.v,v_b\n1,3\n2,4\n"), head, formula)
    assert rows == {"a": [[1], [2]], "b": [[3], [4]], "a2": [[2], [1]]}


def test_labels_that_no_rule_reads_give_an_accuracy():
    rule = compiled(RECORD + "model N -> logits", "N(x) < 0")
    report = dl2c.audit(rule, saved(CLEAN), N=lambda x: 70 - x[:, 1])
    assert report["c"].accuracy == 1 / 3
    report = dl2c.audit(rule, FRAME.assign(label="?!"), N=lambda x: 70 - x[:, 1])
    assert report["c"].accuracy is None and "no accuracy" in report.notes[0]


def test_a_file_is_read_in_bounded_memory(monkeypatch):
    monkeypatch.setattr("dl2c.auditing.table_rows._CHECKED_CELLS", 200)
    rule = compiled("input x: real", "x < 2")
    dl2c.audit(rule, np.zeros(1))
    path = saved("x,note\n" + f"1.5,{'n' * 4000}\n" * 2000)
    tracemalloc.start()
    found = dl2c.audit(rule, path, batch_size=100)["c"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.violations.whole.examples == 2000 and peak < 2e6  # of 8 MB


def test_a_range_holds_its_ends_in_float32():
    frame = pd.DataFrame({"v": torch.tensor([0.3]).numpy()})
    assert read(frame, "record R { v: real in [0, 0.3] } input x: R", "x.v < 0") == {"x": [[0.3]]}
