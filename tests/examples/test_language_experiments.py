"""The language experiments at smoke scale, and the code that they share."""

import gzip
import importlib
import json
from itertools import pairwise, product

import pytest
import torch

from helpers import EXAMPLES


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def run(load, tmp_path):
    """Runs a script, and gives the test scores of each variant."""

    def scores(script, *options):
        report = tmp_path / "report.json"
        load(script).main(["--scale", "smoke", "--seeds", "1", "--report", str(report), *options])
        runs = {name: only for name, (only,) in json.loads(report.read_text()).items()}
        for point in (point for result in runs.values() for point in result["curve"]):
            assert 0 <= point.get("accuracy", point.get("f1")) <= 1 and 0 <= point["satisfied"] <= 1
        return {name: result["test"] for name, result in runs.items()}

    return scores


def test_nli_becomes_transitive(run):
    scores = run("nli")
    before = scores.pop("baseline")["transitivity violated"]
    assert set(scores) == {"s_product", "semantic"}
    for own in scores.values():
        assert own["transitivity violated"] < before / 2 and own["accuracy"] > 0.5


@pytest.mark.parametrize("task", ["nli", "qa"])
def test_attention_goes_to_related_words(task, run):
    scores = run("attention", "--task", task)
    assert scores["augment"]["satisfied"] > max(0.9, scores["baseline"]["satisfied"])


def assert_decode_obeys(scores):
    """dl2c counts `satisfied`, and plain code counts `violated`."""
    for own in scores.values():
        assert (own["decoded satisfied"], own["decoded violated"]) == (1, 0)


def test_chunking_makes_fewer_invalid_sentences_and_none_after_decode(run):
    scores = run("chunking")
    assert_decode_obeys(scores)
    assert all(x["satisfied"] + x["violated"] == pytest.approx(1) for x in scores.values())
    violated = {name: own["violated"] for name, own in scores.items()}
    assert max(violated["augment"], violated["semantic"]) < violated["baseline"]
    assert scores["product"]["accuracy"] > 0.7


def test_the_chunking_rule_alone_teaches_valid_tags(run, rules_alone):
    scores = run("chunking", "--only", "baseline", "product", "semantic")
    before = scores.pop("baseline")["satisfied"]
    assert all(own["satisfied"] > before + 0.4 for own in scores.values())


@pytest.mark.parametrize("variant", ["godel", "semantic"])
def test_the_srl_rules_alone_lower_their_loss(variant, run, rules_alone, load, monkeypatch):
    """The toy task is so easy that its baseline obeys the rules, so scores cannot show this."""

    def fit(model, optimiser, steps, loss, *_, **__):
        for _ in range(5):
            optimiser.zero_grad()
            losses.append(loss(steps))
            losses[-1].backward()
            optimiser.step()
        raise InterruptedError  # to skip the scoring

    losses = []
    monkeypatch.setattr(load("common.experiment"), "fit", fit)
    with pytest.raises(InterruptedError):
        run("srl", "--only", variant)
    assert losses[-1] < losses[0] / 2


def test_srl_learns_roles(run):
    scores = run("srl")
    assert_decode_obeys(scores)
    assert all(own["f1"] > 0.3 for own in scores.values())


@pytest.mark.parametrize(
    ("broken", "first", "second"),
    [
        (None, "B-ARG0 I-ARG0 O O", "O O B-ARG0 B-R-ARG0"),
        ("unique roles", "B-ARG0 O B-ARG0 O", "O O O O"),
        ("frames", "B-ARG2 O O O", "O O O O"),
        ("references", "B-R-ARG0 O O O", "O O O O"),
        ("overlap", "B-ARG0 I-ARG0 I-ARG0 O", "O B-ARG1 I-ARG1 I-ARG1"),
    ],
)
def test_srl_binds_each_rule_to_its_tags(broken, first, second, load):
    srl, corpora = load("srl"), load("common.corpora")
    tags = srl.TagSet([*srl.CORE, "R-ARG0"])
    batch = [corpora.Parsed(tuple("abcd"), [corpora.Proposition(0, "see", "01", [])] * 2)]
    chosen = [[tags.names.index(name) for name in [*row.split(), "O"]] for row in (first, second)]
    roles = torch.eye(len(tags.names), device=srl.DEVICE)[chosen, :][None]
    senses = torch.eye(len(srl.SENSES), device=srl.DEVICE)[0].expand(1, 2, -1)
    knowledge = srl.Knowledge(tags, {("see", "01"): {"ARG0", "ARG1"}})
    results = knowledge.godel(batch, roles, senses)
    assert {name for name, result in results.items() if not result.satisfied} == {broken} - {None}

    barred = knowledge.barred(batch, senses)[0]
    verdicts = srl.broken_rules(tags, chosen, barred.tolist())
    assert {name for name in verdicts if verdicts[name]} == {broken} - {None}
    decoded = knowledge.obedient_tags(roles[0], barred).tolist()
    assert not any(srl.broken_rules(tags, decoded, barred.tolist()).values())
    assert (decoded == chosen) == (broken is None)


def test_srl_rules_agree_with_plain_code_on_random_spans(load):
    srl = load("srl")
    tags = srl.TagSet([*srl.CORE, "R-ARG0", "ARGM"])
    knowledge, seen = srl.Knowledge(tags, {}), set()
    logits = torch.randn(200, 2, 6, len(tags.names), device=srl.DEVICE)
    logits[..., tags.inside] += 2
    chosen = knowledge.valid_tags(logits.flatten(0, 1)).view(200, 2, 6)
    for rows, barred in zip(chosen, torch.rand(200, 2, 6, device=srl.DEVICE) < 0.05, strict=True):
        verdicts = srl.broken_rules(tags, rows.tolist(), barred.tolist())
        assert knowledge.hold(rows, barred) != any(verdicts.values())
        seen.add(tuple(name for name in verdicts if verdicts[name]))
    assert {(), ("overlap",), ("frames",), ("references",)} <= seen


def test_relations_get_arguments_of_the_right_types(run):
    scores = run("relations")
    assert_decode_obeys(scores)
    assert all(min(x["f1"], x["satisfied"]) > 0.9 for x in scores.values())


def test_the_rule_outweighs_relations_that_are_labelled_wrongly(run, load, monkeypatch):
    relations = load("relations")
    gold, scales = relations.gold, relations.SCALES

    def everyone_kills_everything(batch):
        kind, relation, first = gold(batch)
        return kind, torch.full_like(relation, len(relations.RELATIONS) - 1), first

    monkeypatch.setattr(relations, "gold", everyone_kills_everything)
    monkeypatch.setitem(scales, "smoke", scales["smoke"]._replace(weight=10))
    scores = run("relations", "--only", "baseline", "loss")
    assert scores["baseline"]["satisfied"] < 0.1 and scores["loss"]["satisfied"] > 0.9


def test_the_augmented_layer_bars_relations_between_the_wrong_types(run, load, monkeypatch):
    def fit(model, optimiser, steps, loss, *_, **__):
        """Learns the types, and then makes `kill` the likeliest relation by less than the rule."""
        curve = train(model, optimiser, steps, loss, *_, **__)
        last = model.relation.judge[-1]
        last.weight.data.zero_()
        last.bias.data.copy_(torch.tensor([0.0, -9, -9, -9, -9, 2]))
        return curve

    train = load("common.experiment").fit
    monkeypatch.setattr(load("common.experiment"), "fit", fit)
    scores = run("relations", "--only", "baseline", "augment")
    assert scores["baseline"]["satisfied"] < 0.1 and scores["augment"]["satisfied"] > 0.9


def test_decode_repairs_the_relations_of_an_untrained_model(load):
    relations = load("relations")
    sentences = relations.toy_text.links().test
    encoder = relations.frozen(None, (sentence.words for sentence in sentences))
    model = relations.Extractor(encoder, relations.SCALES["smoke"]).to(relations.DEVICE)
    model.relation.judge[-1].bias.data[-1] += 9  # everyone kills everything
    before, after = (relations.evaluate(model, sentences, decode) for decode in (False, True))
    assert before["violated"] > 0.5 > before["satisfied"]
    assert (after["violated"], after["satisfied"]) == (0, 1)


@pytest.mark.parametrize(
    ("script", "file"), [("srl", "frameset.txt"), ("relations", "conll04.corp")]
)
def test_data_with_no_public_loader_is_asked_for(script, file, load, tmp_path):
    for options in ([], ["--data", str(tmp_path)]):
        with pytest.raises(SystemExit, match=file):
            load(script).main(options)


def test_only_valid_tags_survive_the_trip_through_spans(load):
    tags = load("common.spans").TagSet("XY")
    valid = [
        path
        for path in product(range(5), repeat=4)
        if all(b not in tags.inside or a in (b - 1, b) for a, b in pairwise((0, *path)))
    ]
    assert list(filter(tags.valid, product(range(5), repeat=4))) == valid


def test_the_bilstm_ignores_padding(load):
    network, vectors = load("common.text_networks").BiLSTM(3, 4, 0), torch.randn(1, 5, 3)
    token = torch.arange(5)[None] < 3
    torch.testing.assert_close(
        network(vectors, token)[:, :3], network(vectors[:, :3], token[:, :3])
    )


def test_propbank_columns_become_spans(load, tmp_path):
    rows = ["old JJ * - - (ARG0*", "owls NNS * - - *)", "hoot VBP * hoot hoot.02 (V*)"]
    text = "".join(f"doc 0 {index} {row}\n" for index, row in enumerate(rows))
    for split in ("train", "dev", "test"):
        (tmp_path / f"{split}.gold_conll.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "frameset.txt").write_text("hoot 02|0,2\n")
    data, frames = load("common.corpora").propbank(tmp_path)
    assert data.test == [(("old", "owls", "hoot"), [(2, "hoot", "02", [(0, 2, "ARG0")])])]
    assert frames == {("hoot", "02"): {"ARG0", "ARG2"}}


def test_wordnet_relates_inflections_synonyms_and_neighbours(load, tmp_path):
    for part in ("noun", "verb", "adj", "adv"):
        (tmp_path / f"data.{part}").touch()
        (tmp_path / f"{part}.exc").write_text("geese goose\n")
    senses = ["01 05 n 02 bird 0 fowl 0 001 ~ 02 n 0000", "02 05 n 01 goose 0 001 @ 01 n 0000"]
    (tmp_path / "data.noun").write_text("\n".join(senses))
    wordnet = load("common.wordnet").WordNet(tmp_path)
    related = wordnet.related(("Birds", "Oslo"), ("fowl", "geese", "oslo"))
    assert related.tolist() == [[True, True, False], [False, False, True]]
