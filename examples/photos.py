"""Audits an ImageNet classifier from timm on a folder of photos, by the rules in photos.dl2."""

import argparse
from pathlib import Path

import timm
from torch import nn

import dl2c

spec = dl2c.load(Path(__file__).with_suffix(".dl2"))


def classifier(name: str = "resnet18.a1_in1k") -> nn.Module:
    return timm.create_model(name, pretrained=True).eval()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    report = dl2c.audit(spec, parser.parse_args().folder, N=classifier(), pixel_max=1)
    print(report)
    for name, found in report.constraints.items():
        for worst in found.worst[:1]:
            print(f"{name}: photo {worst.index} changes its class at {worst.witness}")
