"""Holds a variable in the precision of its rule, and rounds it only on its way to a model.

No float16 is 0.7, so in that type every point would fail the rule's check of `z in {0.7, 1.1}`, and
a broken rule would pass.
"""

from collections.abc import Container, Mapping

import torch
from torch import Tensor

from dl2c_runtime.env import Env
from dl2c_runtime.models.placement import placement
from dl2c_runtime.signature import Signature


def widen(
    env: Env, dtypes: Mapping[str, torch.dtype], keys: Container[str], signature: Signature
) -> None:
    """Sets `env.widest` and `env.model_dtypes`, so that the variables under `keys` are widened.

    `dtypes` has the type that the models of each variable take.
    """
    given = ((name, env[name]) for name in signature.inputs)
    reals = {name: x for name, x in given if isinstance(x, Tensor) and x.is_floating_point()}
    present = [*dtypes.values(), *(x.dtype for x in reals.values())]
    present += [placement([env[name]])[1] for name in signature.models]  # type: ignore[misc]
    env.widest = torch.float64 if torch.float64 in present else torch.float32
    narrow = {key: dtype for key, dtype in dtypes.items() if key in keys}
    if env.widest is torch.float64:  # so that the ends of a region are computed as its check is
        narrow |= {name: x.dtype for name, x in reals.items()}
        env.update({name: x.double() for name, x in reals.items()})
    env.model_dtypes = {key: dtype for key, dtype in narrow.items() if dtype is not env.widest}
