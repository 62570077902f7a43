"""The unit in which proofs count their effort and that of a search.

*Work* is an estimate of a cost, in seconds of a nominal processor. It is counted and never timed,
so a budget buys the same result on every machine. This file stands outside `proving/` because an
audit needs it even when it imports no prover.
"""

from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")
# A computation that its caller can pause or drop. It yields the work of each piece before it does
# that piece. Write `result = yield from step()` to run one inside another.
Work = Generator[float, None, _Result]

SECONDS_A_STEP = 4e-5  # the fixed cost of a few small torch operations
SECONDS_A_PRODUCT = 3e-11  # one multiplication inside a large operation
SECONDS_A_SEARCH_STEP = 3e-4  # the fixed cost of one step of a search, however many points it has
