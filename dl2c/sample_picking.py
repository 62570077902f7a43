"""Picks some of a batch's samples, for a proof or an audit that works on only those."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from dl2c_runtime.env import BATCH, Env


def picked_samples(
    values: Mapping[str, Any], keys: Iterable[str], samples: Tensor
) -> dict[str, Any]:
    """Returns the values under `keys`, cut down to these samples. A sample may repeat."""

    def picked(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[samples.to(value.device)]
        if isinstance(value, list | tuple):
            return [value[place] for place in samples.tolist()]
        return {key: picked(x) for key, x in value.items()} if isinstance(value, Mapping) else value

    return {key: picked(values[key]) for key in keys if key in values}


def env_of_samples(env: Env, keys: Iterable[str], samples: Tensor) -> Env:
    """Returns the env for these samples. Only the values under `keys` differ between samples."""
    return env.updated(picked_samples(env, keys, samples) | {BATCH: len(samples)})
