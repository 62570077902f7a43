import json
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from safetensors.torch import save_file

from dl2c import images
from dl2c.cli import app

MODELS = """
import torch
print("loading")
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 3))
def broken(x): raise KeyError("oops")
"""
PIXELS = (np.arange(48).reshape(6, 8) * 5).astype(np.uint8)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my_models.py").write_text(MODELS)
    Image.fromarray(PIXELS).save("a deer.png")
    return tmp_path


def run(text, *bindings, options=()):
    with open("q.dl2", "w", encoding="utf-8") as file:
        file.write(text)
    arguments = [word for binding in bindings for word in ("--bind", binding)]
    return CliRunner().invoke(
        app, ["query", "q.dl2", "--json", "--timeout", "0.5", *arguments, *options]
    )


@pytest.mark.parametrize("source", ["my_models.py:net", "my_models:net", "net.pt2"])
def test_an_image_answer_is_saved_exactly_and_drawn(source, folder):
    scope = {}
    exec(MODELS, scope)
    torch.export.save(torch.export.export(scope["net"], (torch.ones(2, 6, 8),)), "net.pt2")
    text = "find i[6, 8] where i in [0, 1], normInf(i - deer) < 0.9, N(i).p[c] > 0.6 init i = deer"
    result = run(
        text, f"N={source}", "deer=a deer.png", "c=2", options=["-o", "out", "--timeout", "20"]
    )
    answer, saved = json.loads(result.stdout), torch.tensor(np.load("out/i.npy"))
    assert (result.exit_code, answer["status"]) == (0, "found") and answer["values"][
        "i"
    ] == saved.tolist()
    assert scope["net"](saved[None]).softmax(1)[0, 2] > 0.6
    assert Image.open("out/i.png").size == (8, 6) and (folder / "out" / "i.compared.png").exists()


def test_it_says_when_8_bits_lose_the_answer():
    for bounds, lost in (("[0.5001, 0.5002]", True), ("[0.2, 0.2]", False)):
        result = run(f"find i[4, 4] where i in {bounds}", options=["-o", "out"])
        assert result.exit_code == 0 and ("8 bits loses" in result.stderr) == lost


def test_nothing_found_exits_with_1(folder):
    result = run("find x[] where tanh(x) > 2", options=["-o", "out"])
    (failure,) = json.loads(result.stdout)["failures"]
    assert result.exit_code == 1 and failure["conjunct"] == "tanh(x) > 2"
    assert (folder / "out" / "closest.x.npy").exists() and not (folder / "out" / "x.npy").exists()


def test_tensors_and_numbers():
    np.save("a.npy", np.array([1, 2], ">f4"))
    save_file({"one": torch.ones(2), "two": torch.full([2], 2.0)}, "b.safetensors")
    result = run("eval a + b + c + d", "a=a.npy", "b=b.safetensors:two", "c=0.5", "d=[10, 20]")
    assert json.loads(result.stdout)["returned"] == [[13.5, 24.5]]


def test_pixels_follow_the_range_of_the_query():
    result = run("find i[6, 8, 3] where i in [0, 255] init i = deer", "deer=a deer.png")
    assert json.loads(result.stdout)["values"]["i"][0][1] == [5, 5, 5]


def rotated():
    image = Image.fromarray(np.rot90(PIXELS))
    image.getexif()[0x0112] = 6
    return image


@pytest.mark.parametrize(
    "saved",
    [
        lambda: Image.fromarray(PIXELS).convert("RGB"),
        lambda: Image.fromarray(PIXELS).convert("RGBA"),
        lambda: Image.fromarray(PIXELS).convert("P"),
        lambda: Image.fromarray(PIXELS.astype(np.uint16) * 257),
        rotated,
    ],
)
def test_an_image_reads_the_same_however_it_was_saved(saved, folder):
    image = saved()
    image.save("other.png", exif=image.getexif())
    torch.testing.assert_close(
        images.read(folder / "other.png", [(6, 8)], 1), torch.tensor(PIXELS) / 255
    )


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("v", "NAME=SOURCE"),
        ("v=absent.npy", "No such file"),
        ("v=objects.npy", "cannot bind v to objects.npy"),
        ("v=empty.npy", "not a whole .npy file"),
        ("v=weights.pt", "a pickle can run code"),
        ("v=clear.png", "transparent"),
        ("v=my_models.py:nett", "did you mean `net`?"),
        ("v=my_models.py:broken", "KeyError: 'oops'"),
        ("w=1", "unknown name `v`"),
    ],
)
def test_a_bad_binding_exits_with_2(binding, message):
    np.save("objects.npy", np.array([{}], dtype=object))
    open("empty.npy", "wb").close()
    Image.new("RGBA", (4, 4)).save("clear.png")
    result = run("eval v(1.0)", binding)
    assert result.exit_code == 2 and message in result.stderr and not result.stdout


def test_ctrl_c_prints_and_saves_the_closest_point(folder):
    (folder / "impatient.py").write_text(
        "import itertools, signal\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it\n"
        "calls = itertools.count()\n"
        "def net(x):\n"
        "    if next(calls) == 20: signal.raise_signal(signal.SIGINT)\n"
        "    return x\n"
    )
    options = ["-o", "out", "--timeout", "60"]
    result = run("find z[] where z in [0, 1], N(z) > 2", "N=impatient.py:net", options=options)
    assert (result.exit_code, json.loads(result.stdout)["values"]) == (130, {"z": 1})
    assert np.load("out/closest.z.npy") == 1 and "interrupted" in result.stderr
