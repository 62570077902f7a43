"""Folders of images, and data sets of Pillow images, against torchvision's own reading."""

import numpy as np
import pytest
import torch
from PIL import Image

import dl2c

pytestmark = pytest.mark.filterwarnings("ignore::dl2c.SpecWarning")

PIXELS = np.random.default_rng(0).integers(256, size=(13, 22, 3), dtype=np.uint8)


def seen(data, shape="3, 8, 8", **options):
    """Returns each sample as the rule sees it, in order."""
    rule = dl2c.compile(f"input x: real[{shape}] constraint c: sum(x) < 0", backend="torch")
    worst = dl2c.audit(rule, data, pixel_max=255, worst=99, **options)["c"].worst
    return [own.inputs["x"] for own in sorted(worst, key=lambda own: own.index)]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_sizes_and_modes_read_as_in_torchvision(tmp_path):
    from torchvision import transforms

    modes = ["RGB", "L", "P", "RGBA", "CMYK", "1"]
    images = [
        Image.fromarray(PIXELS[: 13 - i, : 22 - 3 * i]).convert(x) for i, x in enumerate(modes)
    ]
    for number, image in enumerate(images):
        save(tmp_path / f"{number}.TIF", image)
    for name in ("notes.txt", "._0.png", ".DS_Store"):
        (tmp_path / name).write_text("no image")
    for resize, steps in [
        ("crop", [transforms.Resize(8), transforms.CenterCrop(8)]),
        ("stretch", [transforms.Resize([8, 8])]),
    ]:
        read = transforms.Compose([*steps, transforms.PILToTensor()])
        expected = [read(x.convert("RGB")).float() for x in images]
        for data in (tmp_path, [(x, 0) for x in images], ({"x": x} for x in images)):
            torch.testing.assert_close(seen(data, resize=resize), expected)


def test_rotation_depth_and_open_sizes(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    save(tmp_path / "a.png", Image.fromarray(np.rot90(PIXELS)), exif=exif)
    save(tmp_path / "b.png", Image.fromarray(PIXELS[:5, :, 0].astype(np.uint16) * 257))
    turned, deep = seen(tmp_path, "3, h, w")
    assert (turned.permute(1, 2, 0).numpy() == PIXELS).all()
    assert (deep.numpy() == PIXELS[:5, :, 0]).all()
    assert [x.shape for x in seen(tmp_path, "16")] == [(16,)] * 2
    with pytest.raises(ValueError, match="differ in size"):
        seen(tmp_path, "3, h, w", batch_size=2)
    (tmp_path / "c.jpg").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"cannot read the image .*c\.jpg"):
        seen(tmp_path)


@pytest.mark.parametrize(
    ("folders", "labels", "expected"),
    [
        ({"a": 0, "b": 1, "c": 2}, "", 1),
        ({"Red": 0, "Blue": 2}, "labels red, green, blue", 1),
        ({"red": 0, "green": 1, "blue": 2}, "", 1 / 3),
        ({"0": 0, "2": 2}, "", 1),
        ({"1": 0, "2": 1, "3": 2}, "", "do not show which"),
        ({"red": 0, "blue": 2}, "", "do not show which"),
        ({"train/a": 0, "val/a": 1, "test/a": 2}, "", "holds the splits"),
        ({"a": 0, ".": 1}, "", "is in none"),
    ],
)
def test_subfolders_are_classes(folders, labels, expected, tmp_path):
    for name, channel in folders.items():
        save(tmp_path / name / "i.png", Image.new("RGB", (5, 6), 255 << 8 * channel))
    rule = dl2c.compile(
        f"model N -> logits[3] input x: real[3, 4, 4] input y: int {labels}\n"
        "constraint c: class(N(x)) = y",
        backend="torch",
    )
    options = {"N": lambda x: x.mean([2, 3]), "pixel_max": 1}
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=expected):
            dl2c.audit(rule, tmp_path, **options)
    else:
        found = dl2c.audit(rule, tmp_path, **options)["c"]
        assert found.satisfied == found.accuracy == expected
