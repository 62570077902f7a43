"""Two gloo processes on loopback give what one process gives."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import dl2c
import two_ranks
from helpers import EXAMPLES, identity


def torchrun(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", str(port)]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, command)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_training_metrics_and_audits_agree(tmp_path):
    torchrun(two_ranks.__file__, tmp_path)
    alone, _ = two_ranks.run()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for key in ("weights", "weight", "searched"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)
    assert first["audit"] == second["audit"]
    assert first["metric"] == second["metric"] == alone["metric"]
    torch.testing.assert_close(first["weights"], alone["weights"])
    torch.testing.assert_close(first["weight"], alone["weight"])
    for name, expected in alone["audit"].items():
        found, worst = first["audit"][name], expected.pop("worst")
        assert {x["index"]: x["loss"] for x in found.pop("worst")} == pytest.approx(
            {x["index"]: x["loss"] for x in worst}, rel=1e-4
        )
        assert found == expected


def test_the_audit_command_shards_itself(tmp_path):
    np.savez(tmp_path / "data.npz", x=torch.randn(50, 100).mul(40).numpy())
    spec, data = EXAMPLES / "groups.dl2", tmp_path / "data.npz"
    options = ["--data", data, "--bind", "N=torch:clone", "--batch-size", 8, "--json"]
    report = json.loads(torchrun("-m", "dl2c", "audit", spec, *options, "-o", tmp_path / "two"))
    alone = dl2c.audit(spec, data, N=identity, output=tmp_path / "one").to_dict()
    assert (report["constraints"], report["data"]) == (alone["constraints"], alone["data"])
    one, two = ((tmp_path / name / "violations.csv").read_text() for name in ("one", "two"))
    assert one == two and one.count("\n") > 2
