"""A .pt2 archive computes what its model did, and none of its text or pickles is run."""

import io
import os
import zipfile

import pytest
import torch
from torch import nn

import dl2c
from dl2c import pt2
from dl2c_runtime.network.recording import record


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Dropout())
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.scale = torch.rand(2)

    def forward(self, x, *, shift):
        with torch.no_grad():
            scale = self.scale * 2
        left, _ = self.attention(self.body(x)).reshape(x.shape[0] * 2, -1).split(4, 1)
        best, _ = left.reshape(x.shape[0], 2, 4).clamp(max=torch.inf).max(2)
        with torch.autocast("cpu", enabled=False):
            best = best + torch.arange(2).to(x.dtype)
        return {"logits": best * scale + shift, "rest": (x[:, [0, 2]], None)}


def saved(path, model, *arguments, **options):
    torch.export.save(torch.export.export(model, arguments, **options), path)
    return path


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_values_and_gradients_at_any_batch_size(is_dynamic, tmp_path):
    model, shapes = Varied().eval(), [{0: torch.export.Dim.AUTO}] * 2 if is_dynamic else None
    options = {"kwargs": {"shift": torch.rand(3, 2)}, "dynamic_shapes": shapes}
    loaded = pt2.load(saved(tmp_path / "m.pt2", model, torch.rand(3, 4, 4), **options))
    assert dict(loaded.named_parameters()).keys() == dict(model.named_parameters()).keys()
    for count in (1, 3, 7):
        x, shift = torch.rand(count, 4, 4, requires_grad=True), torch.rand(count, 2)
        results = [own(x, shift=shift) for own in (loaded, model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y["logits"].sum(), x) for y in results))
    with pytest.raises(ValueError, match="exported with shape"):
        loaded(torch.rand(3, 4, 5), shift=shift)


class Shaped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.token = function, nn.Parameter(torch.rand(1, 2))

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.parametrize("exported", [1, 4])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x.view(x.shape[0], -1).reshape(x.shape[0] * 2, 2).exp().view(x.shape[0], 4),
        lambda m, x: torch.cat([m.token.view(2).expand(x.shape[0], -1), x], 1),
    ],
)
def test_a_fixed_batch_size_needs_no_padding(function, exported, tmp_path):
    model = Shaped(function)
    loaded = pt2.load(saved(tmp_path / "m.pt2", model, torch.rand(exported, 4)))
    for count in (1, 2, 9):
        x = torch.rand(count, 4)
        recording, _ = record(lambda given: [loaded(*given)], [x])
        assert recording.operations[-1].shape[0] == count and len(recording.operations) < 8
        torch.testing.assert_close(loaded(x), model(x))


@pytest.mark.parametrize(
    "function",
    [lambda m, x: x - x.amax(0), lambda m, x: x.sum(1, True).squeeze(), lambda m, x: x * len(x)],
)
def test_a_graph_keeps_the_meaning_that_it_has_at_its_own_batch_size(function, tmp_path):
    model, x = Shaped(function), torch.rand(5, 4)
    loaded = pt2.load(saved(tmp_path / "m.pt2", model, torch.rand(4, 4)))
    expected = torch.cat([model(x[:4]), model(x[4:].expand(4, -1))[:1]])
    torch.testing.assert_close(loaded(x), expected)
    torch.testing.assert_close(loaded(x[4:]), expected[4:])


@pytest.mark.parametrize(
    ("function", "exported"),
    [
        (lambda m, x: torch.where(x.max() > 1.5, x / 255, x), 1),
        (lambda m, x: x / x.norm().clamp(min=8), 1),
        (lambda m, x: x.exp().narrow(0, 0, len(x)), 4),
    ],
)
def test_a_use_of_the_batch_that_small_random_samples_hide(function, exported, tmp_path):
    model, x = Shaped(function), torch.arange(24.0).view(6, 4) / 3
    loaded = pt2.load(saved(tmp_path / "m.pt2", model, torch.rand(exported, 4)))
    torch.testing.assert_close(loaded(x), torch.cat([model(row[None]) for row in x]))


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_lstm_never_gets_a_state_of_another_batch_size(batch_first, tmp_path):
    """torch does not check that, and corrupts the heap."""
    model = Shaped(lambda m, x: m.lstm(x if batch_first else x.transpose(0, 1))[1][0][0])
    model.lstm, x = nn.LSTM(8, 4, batch_first=batch_first), torch.rand(9, 12, 8)
    loaded = pt2.load(saved(tmp_path / "m.pt2", model.eval(), x[:1]))
    torch.testing.assert_close(loaded(x), model(x))


@pytest.mark.parametrize("width", [1, 3])
def test_a_batch_of_one_that_is_squeezed_takes_more(width, tmp_path):
    model, x = Shaped(lambda m, x: x[:, :width].squeeze()), torch.rand(5, 4)
    loaded = dl2c.load_pt2(saved(tmp_path / "m.pt2", model, x[:1].clone()))
    assert torch.equal(loaded(x), model(x))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(4)])
def test_training_mode_is_refused(layer, tmp_path):
    with pytest.raises(ValueError, match="training mode"):
        pt2.load(saved(tmp_path / "m.pt2", layer, torch.rand(3, 4)))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    model, path = nn.Linear(4, 2), tmp_path_factory.mktemp("pt2") / "m.pt2"
    return model, saved(path, model, torch.rand(3, 4), dynamic_shapes=[{0: torch.export.Dim.AUTO}])


def edited(path, part, edit):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            content = edit(old.read(name)) if part in name else old.read(name)
            assert (content != old.read(name)) == (part in name)
            new.writestr(name, content)
    (changed := path.with_name("edited.pt2")).write_bytes(buffer.getvalue())
    return changed


@pytest.mark.parametrize(
    ("part", "edit"),
    [
        ("sample_inputs", lambda _: b"cos\nmkdir\n(Vran\ntR."),
        (
            "model.json",
            lambda x: x.replace(b"Symbol(", b"__import__('os').mkdir('ran') or Symbol("),
        ),
    ],
)
def test_code_in_an_archive_is_not_run(part, edit, plain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, path = plain
    x = torch.rand(5, 4)
    assert torch.equal(pt2.load(edited(path, part, edit))(x), model(x)) and not os.listdir()


@pytest.mark.parametrize(
    ("part", "old", "new", "message"),
    [
        ("weights_config", b'"use_pickle": false', b'"use_pickle": true', "is a pickle"),
        ("weights_config", b'"as_int": 2', b'"as_int": 2000', "not a whole archive"),
        ("model.json", b"torch.ops.aten.linear.default", b"torch.os.getcwd", "does not run"),
        ("model.json", b"aten.linear.", b"aten.from_file.", "does not run"),
        ("model.json", b"aten.linear.", b"aten.save.", "does not run"),
    ],
)
def test_what_could_run_code_is_refused(part, old, new, message, plain):
    with pytest.raises(ValueError, match=message):
        pt2.load(edited(plain[1], part, lambda content: content.replace(old, new)))
