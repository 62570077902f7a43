"""A slow projection on a ball within a box, which shares no code with the runtime."""

import numpy as np


def reference_projection(point, lower, upper, centre, radius, norm):
    """Bisects on the multiplier of the ball's constraint."""

    def at(multiplier):
        offset = point - centre
        soft = np.sign(offset) * np.maximum(abs(offset) - multiplier, 0)
        return np.clip(centre + (offset / (1 + multiplier) if norm == 2 else soft), lower, upper)

    low, high = 0.0, 1e12
    for _ in range(200):
        middle = (low + high) / 2
        inside = np.linalg.norm(at(middle) - centre, norm) <= radius
        low, high = (low, middle) if inside else (middle, high)
    return at(high)
