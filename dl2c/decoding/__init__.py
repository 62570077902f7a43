"""Exact reasoning about predicted labels: the semantic loss, and `decode`.

label formula  --grounding-->  terms  --diagram-->  circuit  --kernels, sweeps-->  loss or labels
                                  `--solver-->  labels, where a circuit would be too large

`terms.py` defines a *term*, a *label* and a *reading*, and `circuit.py` a *slot*. An *operand* is a
tensor that the formula reads, and a *source* is a tensor of scores that labels are drawn from.
"""

from dl2c.decoding.decoder import Decoded, build

__all__ = ["Decoded", "build"]
