import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)

# Shrinking compiles hundreds of specs; add Phase.shrink here when a failure needs it.
settings.register_profile(
    "quick",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["torch", "simd", "triton"])
def backend(request):
    """The backends that are quick to build. Tests under `compile` name it themselves."""
    if request.param == "triton":
        pytest.importorskip("triton")
    on_gpu = torch.cuda.is_available() and request.param != "simd"
    with torch.device("cuda" if on_gpu else "cpu"):
        yield request.param


@pytest.fixture
def rules_alone(monkeypatch):
    """Takes the gradient away from an experiment's labels, so that only its rules can teach."""
    own = torch.nn.functional.cross_entropy
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", lambda *x, **k: 0 * own(*x, **k))
