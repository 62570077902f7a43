"""Makes sure that a figure for a search on a GPU is that of the tier which it claims."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.timing import ON_GPU, Job
from dl2c_runtime.replaying.replays import CAPTURE_PRICE
from dl2c_runtime.searching.history import TIERS
from dl2c_runtime.stages.tiers import TRITON_PRICE

FASTEST = "replayed and fused"


def warmed(job: Job) -> Job:
    """On a GPU, repeats the job until it has paid for every kernel and capture."""
    start = TIERS.total()
    while ON_GPU and TIERS.total() - start < TRITON_PRICE + 32 * CAPTURE_PRICE:
        job()
    return job


@contextmanager
def timing_tier(tier: str, share: float) -> Iterator[None]:
    """Prints what ran the block's steps. On a GPU, `tier` must have run more than that share."""
    before = Counter(TIERS)
    yield
    steps = TIERS - before
    print(f"  dl2c's steps by tier: {dict(steps)}")
    assert not ON_GPU or steps[tier] > share * steps.total(), f"it did not time the tier {tier!r}"
