"""The audit of examples/photos.py beside a dense grid: verdicts, evaluations and time.

Run `python -m benchmarks.photos FOLDER`. The grid takes about 400 evaluations for each photo.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2 import functional as vision

import dl2c
from examples import photos

SIZE = 128
Change = Callable[[Tensor, list[float]], Tensor]
BILINEAR = vision.InterpolationMode.BILINEAR
# Steps of one degree, one pixel, and a hundredth of white.
GRIDS: dict[str, tuple[Tensor, Change]] = {
    "turned": (torch.arange(-30.0, 31)[:, None], lambda x, at: vision.rotate(x, at[0], BILINEAR)),
    "moved": (
        torch.cartesian_prod(*[torch.arange(-8.0, 9)] * 2),
        lambda x, at: vision.affine(x, 0, at, 1, [0], BILINEAR),
    ),
    "lit": (torch.linspace(-0.2, 0.2, 41)[:, None], lambda x, at: (x + at[0]).clamp(0, 1)),
}


def read(folder: Path) -> Tensor:
    paths = sorted(x for x in folder.rglob("*") if x.suffix.lower() in (".jpg", ".jpeg", ".png"))
    images = (vision.resize(Image.open(path).convert("RGB"), [SIZE]) for path in paths)
    return torch.stack([vision.pil_to_tensor(vision.center_crop(x, [SIZE])) for x in images]) / 255


@torch.no_grad()
def kept_on_grid(model: nn.Module, x: Tensor, rule: str) -> Tensor:
    """Returns, for each photo, whether every point of the rule's grid keeps its class."""

    def answer(images: Tensor) -> Tensor:
        normalised = vision.normalize(images, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        return model(normalised).argmax(1)

    (points, change), own = GRIDS[rule], answer(x)
    return torch.stack([answer(change(x, at)) == own for at in points.tolist()]).all(0)


def compare(folder: Path) -> None:
    model, sizes = photos.classifier(), list[int]()
    model.register_forward_pre_hook(lambda _, given: sizes.append(len(given[0])))

    def show(name: str, share: Callable[..., float], rule: str) -> None:
        sizes.clear()
        start = time.perf_counter()
        found, seconds = share(rule), time.perf_counter() - start
        print(f"  {rule:<8}{name:<8}{found:>10.1%}{sum(sizes):>13,}{seconds:>8.1f} s", flush=True)

    def on_grid(rule: str) -> float:
        return float(kept_on_grid(model, read(folder), rule).float().mean())

    def audited(rule: str) -> float:
        # Behind a function, every evaluation runs the module, and so is counted by its hook.
        bound = {"N": lambda images: model(images)}
        report = dl2c.audit(getattr(photos.spec, rule), folder, bound, pixel_max=1, progress=False)
        return report[rule].satisfied

    print(f"\nPhotos\n  {'':<16}{'satisfied':>10}{'evaluations':>13}{'time':>10}")
    for rule in GRIDS:
        show("grid", on_grid, rule)
        show("dl2c", audited, rule)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    compare(parser.parse_args().folder)
