"""A scikit-learn estimator gives a rule what it gives its own user."""

import json
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import dl2c
from dl2c.cli import app

pytestmark = pytest.mark.filterwarnings("ignore::dl2c.SpecWarning", "error::UserWarning:sklearn")

HEAD = """
record Row { income: real in [0, 1]  sex: {male, female}  region: onehot {north, south} }
labels refused, granted
input x: Row  input y: int  input p: real
"""
INCOME, SEX, REGION = np.random.default_rng(0).random((3, 80)) * [[1], [2], [2]]
SEX, REGION = SEX.astype(int), REGION.astype(int)
ROWS = torch.tensor(np.stack([INCOME, SEX, 1 - REGION, REGION], 1))
NAMED = pd.DataFrame(
    {
        "Region": np.array(["North", "South"])[REGION],
        "income": INCOME,
        "sex": np.array(["male", "female"])[SEX],
    }
)
Y = np.where(INCOME + 0.3 * SEX - 0.2 * REGION > 0.5, "granted", "refused")


def pipeline(*columns):
    encoder = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    columns = make_column_transformer((encoder, [*columns]), ("passthrough", ["income"]))
    return make_pipeline(columns, LogisticRegression())


@pytest.mark.parametrize(
    ("estimator", "frame"),
    [
        (LogisticRegression(), ROWS.numpy()),
        (pipeline("sex", "Region"), NAMED.assign(id=1)),
        (pipeline("sex", "Region"), NAMED.assign(sex=SEX)),
        (LogisticRegression(), pd.get_dummies(NAMED, drop_first=True)),
        (
            HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=3),
            NAMED.astype({"sex": "category", "Region": "category"}),
        ),
    ],
)
def test_it_gets_the_columns_that_it_was_fitted_on(estimator, frame):
    granted = torch.tensor(estimator.fit(frame, Y).predict_proba(frame)[:, 0])
    assert rule("prob", "N(x)")(N=estimator, x=ROWS, p=granted).satisfied.all()


def rule(declared, term):
    text = f"{HEAD} model N -> {declared} constraint c: abs({term} - p) <= 1e-9"
    return dl2c.compile(text, backend="torch").c


def test_each_declaration():
    model = LogisticRegression().fit(ROWS.numpy(), Y)
    granted = torch.tensor(model.predict_proba(ROWS.numpy())[:, 0])
    for declared, term in [
        ("logits", "N(x).p"),
        ("logits[2]", "N(x).p[granted]"),
        ("logprob[2]", "exp(N(x)[1])"),
        ("prob[2]", "1 - N(x)[refused]"),
    ]:
        assert rule(declared, term)(N=model, x=ROWS, p=granted).satisfied.all(), declared
    with pytest.raises(TypeError, match="declare it as `prob` or `logits`"):
        rule("real", "N(x)")(N=model, x=ROWS, p=granted)
    line = LinearRegression().fit(ROWS.numpy(), 3 * INCOME)
    assert rule("real", "N(x)")(N=line, x=ROWS, p=3 * ROWS[:, 0]).satisfied.all()
    margins = LinearSVC().fit(ROWS.numpy(), Y)
    scores = torch.tensor(-margins.decision_function(ROWS.numpy()))
    assert rule("logits", "N(x)")(N=margins, x=ROWS, p=scores).satisfied.all()


def test_what_does_not_fit_is_named():
    c, given = rule("prob", "N(x)"), {"x": ROWS, "p": ROWS[:, 0]}
    with pytest.raises(ValueError, match="no field of the record: 'debt'"):
        c(N=LogisticRegression().fit(NAMED[["income"]].assign(debt=1), Y), **given)
    with pytest.raises(ValueError, match="list the same ones"):
        c(N=LogisticRegression().fit(ROWS.numpy(), np.where(SEX, "granted", "no")), **given)


def test_audits_and_queries_from_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, classes = pd.get_dummies(NAMED), np.where(Y == "granted", 7, -1)
    tree = DecisionTreeClassifier(random_state=0).fit(frame, classes)
    joblib.dump(tree, "tree.joblib")
    NAMED.assign(target=classes).to_csv("rows.csv")
    (tmp_path / "s.dl2").write_text(
        f"{HEAD} model N -> prob[2]\n"
        "constraint fair: forall z like x except sex: class(N(z)) = y\n"
        "find Row a where a.income <= 0.3, class(N(a)) = granted"
    )
    bound = "s.dl2 --json --bind N=tree.joblib"
    refused = CliRunner().invoke(app, f"audit {bound} --data rows.csv")
    assert refused.exit_code == 2 and "--trust-pickles" in refused.stderr

    done = CliRunner().invoke(app, f"audit {bound} --data rows.csv --trust-pickles")
    found = json.loads(done.stdout)["constraints"]["fair"]
    swapped = frame.assign(sex_male=frame.sex_female, sex_female=frame.sex_male)
    assert found["accuracy"] == 1 > found["satisfied"] == np.mean(tree.predict(swapped) == classes)

    assert found["proved"] == found["satisfied"]  # the two sexes can be listed

    done = CliRunner().invoke(app, f"query {bound} --trust-pickles")
    assert json.loads(done.stdout)["status"] == "found"
    income, sex, north, south = dl2c.query(tmp_path / "s.dl2", {"N": tree}).values["a"].tolist()
    answer = pd.DataFrame([[income, north, south, sex, 1 - sex]], columns=frame.columns)
    assert income <= 0.3 and tree.predict(answer) == 7


def test_categoricals_keep_the_spelling_that_a_booster_saw():
    class LikeLightGBM(BaseEstimator):
        feature_names_in_ = ("Region", "income")
        booster_ = SimpleNamespace(pandas_categorical=[["South", "North"]])

        def predict(self, frame):
            if frame.Region.dtype != "category":
                raise ValueError("categorical_feature do not match")
            return frame.Region == "South"

    assert rule("real", "N(x)")(N=LikeLightGBM(), x=ROWS, p=ROWS[:, 3]).satisfied.all()


def test_a_label_that_was_never_on_in_training_stays_off():
    x = np.linspace(0, 1, 20)[:, None]
    labels = np.hstack([x > 0.5, x > 2, x < 2]).astype(int)
    tree = DecisionTreeClassifier().fit(x, labels)
    head = "model N -> multilabel[3]  input x: real[1]  constraint c:"
    for place in range(3):
        rule = dl2c.compile(f"{head} N(x).p[{place}] > 0.5", backend="torch").c
        found = rule(N=tree, x=torch.tensor(x)).satisfied
        assert found.tolist() == (tree.predict(x)[:, place] == 1).tolist()
