"""Exact reasoning about predicted labels: the semantic loss, and `decode`.

label formula  --grounding-->  terms  --diagram-->  circuit  --kernels, sweeps-->  loss or labels
                                  `--solver-->  labels, where a circuit would be too large
"""

from dl2c.decoding.decoder import Decoded, build

__all__ = ["Decoded", "build"]
