"""One sample's step in a box or a ball: its best point, its move and its projection.

This is the source of both the CPU's loop kernel and the Triton kernel. It follows `Ascent.move`
and `regions/ball.py`, with which its first launch is compared. `step_loops.py` and
`step_triton.py` each supply `tl`, `tm` and these words:

- `range(0, count, BLOCK)` visits a sample's elements, and `places(i)` gives their positions.
- `load` and `store` reach the elements at `i`, and `first` reads the first one.
- `barrier()` makes stores visible to the loads that follow.
- `held(x)` is a number that a loop updates with `changed`, `summed` or `largest`; `now` reads it.
- `kept(x, slot, i, is_known)` is `x`. A CPU stores it, and where it `is_known` loads it instead.
- `wanted(flag, count)` is `count`, or 0 where no sample in hand has the flag.
"""

# mypy: disable-error-code="no-untyped-def, name-defined, call-arg"
# Triton reads annotations as kernel types, and `bound` supplies the names.
# ruff: noqa: F821

from collections.abc import Callable
from types import FunctionType
from typing import Any

from dl2c_runtime.strategies import steering

MOST_ROUNDS = 64  # of Newton's method in a projection


def step_in_box(
    moved, point, gradient, lower, upper, best, noise, margin, state, step_size, count, real
):
    """Takes one step in a box, and returns whether the sample starts over."""
    flat, headroom = _is_flat(gradient, count, real), held(tl.full((), 0, real))
    for i in range(0, count, BLOCK):
        slope = load(gradient, i, count)
        face = tl.where(slope > 0, load(upper, i, count), load(lower, i, count))
        headroom = summed(headroom, slope * (face - load(point, i, count)), i, count)
    again = flat | (is_slow(state, margin) & ((margin + now(headroom) > 0) == 0))
    for i in range(0, count, BLOCK):
        here, low, high = load(point, i, count), load(lower, i, count), load(upper, i, count)
        store(best, i, count, tl.where(margin >= state.score, here, load(best, i, count)))
        size = tl.where(step_size > 0, step_size, (high * 0.5 - low * 0.5) * state.rate)
        drawn = _next_noise(load(noise, i, count), i, real)
        store(noise, i, count, drawn)
        far = _far(flat, drawn, high * drawn + low * (1 - drawn), low + (high - here))
        there = tl.where(again, far, here + tm.sign(load(gradient, i, count)) * size)
        store(moved, i, count, _clamp(there, low, high))
    return again


def step_in_ball(
    moved, point, gradient, lower, upper, best, noise, margin, state, step_size, count, real,
    centre, radius, reach, huge, half_ulp, renews_noise, norm,
):  # fmt: skip
    """Takes one step in a ball, and returns whether the sample starts over."""
    flat = _is_flat(gradient, count, real)
    again = flat | is_slow(state, margin)
    steepest = held(tl.full((), 0, real))
    for i in range(0, count, BLOCK):
        here, low, high = load(point, i, count), load(lower, i, count), load(upper, i, count)
        store(best, i, count, tl.where(margin >= state.score, here, load(best, i, count)))
        drawn = load(noise, i, count)
        drawn = tl.where(renews_noise > 0, _next_noise(drawn, i, real), drawn)
        store(noise, i, count, drawn)
        slope = kept(_unblocked(load(gradient, i, count), here, low, high, huge), 0, i, False)
        steepest = largest(steepest, tl.abs(slope), i, count)
    barrier()

    length = held(tl.full((), 0 if norm == 2 else 1, real))
    if norm == 2:
        for i in range(0, count, BLOCK):
            here, low, high = load(point, i, count), load(lower, i, count), load(upper, i, count)
            slope = kept(_unblocked(load(gradient, i, count), here, low, high, huge), 0, i, True)
            slope = tm.divide(slope, now(steepest))
            length = summed(length, slope * slope, i, count)
    spread = _scatter(moved, noise, lower, upper, reach, wanted(again, count), real, norm)
    slope_length = tm.sqrt(now(length))
    size = tl.where(step_size > 0, step_size, reach * state.rate)
    for i in range(0, count, BLOCK):
        here, low, high = load(point, i, count), load(lower, i, count), load(upper, i, count)
        slope = kept(_unblocked(load(gradient, i, count), here, low, high, huge), 0, i, True)
        slope = tm.divide(slope, now(steepest))
        slope = _or(tm.divide(slope, slope_length) if norm == 2 else slope, 0)
        middle = load(centre, i, count)
        scattered = middle + load(moved, i, count) * spread
        far = _far(flat, load(noise, i, count), scattered, low + (high - here))
        store(moved, i, count, tl.where(again, far, here + slope * size) - middle)
    barrier()
    _project(moved, lower, upper, centre, radius, half_ulp, count, real, norm)
    return again


def start(moved, noise, lower, upper, anchor, reaches, count, real, centre, ball, half_ulp, norm):
    """Stores a start as `ascent.random_starts` draws it, or the anchor if `reaches` is false."""
    if norm:
        spread = _scatter(moved, noise, lower, upper, ball[1], count, real, norm)
    share = tl.where(reaches, _fraction(first(noise) * 64), 0)
    for is_drawn in (True, False) if anchor else (True,):
        for i in range(0, count, BLOCK):
            low, high, drawn = load(lower, i, count), load(upper, i, count), load(noise, i, count)
            here, middle = load(moved, i, count), load(centre, i, count) if norm else 0
            if is_drawn:
                there = middle + here * spread if norm else high * drawn + low * (1 - drawn)
            else:
                there = load(anchor, i, count) + (here - load(anchor, i, count)) * share
                there = tl.where(tl.abs(there) < INF, there, here)
            store(moved, i, count, there - middle if norm else _clamp(there, low, high))
        if norm:
            _project(moved, lower, upper, centre, ball[0], half_ulp, count, real, norm)


def _scatter(moved, noise, lower, upper, reach, count, real, norm):
    """Stores a random offset in `moved`. Returns the factor that brings it within `reach`."""
    focus, widest = _fraction(first(noise) * 37), held(tl.full((), 0, real))
    if norm == 1:
        for i in range(0, count, BLOCK):
            size = tl.abs(2 * load(noise, i, count) - 1)
            size = tl.where(load(lower, i, count) < load(upper, i, count), size, 0)
            widest = largest(widest, size, i, count)
    per_widest = tl.where(now(widest) > 0, tm.divide(tl.full((), 1, real), now(widest)), 0)
    total = held(tl.full((), 0, tl.float64))
    for i in range(0, count, BLOCK):
        is_free = load(lower, i, count) < load(upper, i, count)
        signed = tl.where(is_free, 2 * load(noise, i, count) - 1, 0)
        if norm == 1:
            share = tl.abs(signed) * per_widest
            share = tl.where(focus >= 0.25, share * share, share)
            share = tl.where(focus >= 0.5, share * share, share)
            share = tl.where(focus >= 0.75, share * share, share)
            signed = tm.sign(signed) * share * 2 * now(widest)
        store(moved, i, count, signed)
        total = summed(total, _measure(signed, 1, norm), i, count)
    barrier()
    length = tm.maximum(tm.sqrt(now(total)) if norm == 2 else now(total), 1)
    return tm.divide(_or(reach, 0), length.to(real))


def _project(moved, lower, upper, centre, radius, half_ulp, count, real, norm):
    """Replaces the offsets in `moved` with the nearest point of the ball within the box."""
    zero = tl.full((), 0, tl.float64)
    unit = _clamp(radius.to(tl.float64), zero + 1e-150, zero + 1e150)
    per_unit = (zero + 1) / unit
    budget = _measure(radius, per_unit, norm)
    forced, extent = held(zero), held(zero)
    for i in range(0, count, BLOCK):
        size, least, most, way = _sizes(
            moved, lower, upper, centre, radius, per_unit, i, count, norm, False
        )
        forced = summed(forced, least, i, count)
        extent = summed(extent, size, i, count) if norm == 2 else largest(extent, size, i, count)
    room = budget - now(forced)

    start = zero + (norm - 1)
    low = held(_clamp(room / now(extent), zero, zero + 1) if norm == 2 else -now(extent))
    high, guess, t, used, is_open = (
        held(start),
        held(start),
        held(start),
        held(zero),
        held(zero + 1),
    )
    for _round in range(0, MOST_ROUNDS, 1):
        for _once in range(0, wanted(now(is_open) > 0, 1), 1):
            t = changed(t, now(guess))
            used, rate = changed(used, zero), held(zero)
            for i in range(0, count, BLOCK):
                size, least, most, way = _sizes(
                    moved, lower, upper, centre, radius, per_unit, i, count, norm, True
                )
                line = size * now(t) if norm == 2 else size + now(t)
                part = _between(line, least, most)
                used = summed(used, part - least, i, count)
                slope = size if norm == 2 else tl.zeros_like(size) + 1
                rate = summed(rate, tl.where(part == line, slope, 0), i, count)
            excess = now(used) - room
            low = changed(low, tl.where(excess <= 0, now(t), now(low)))
            high = changed(high, tl.where(excess >= 0, now(t), now(high)))
            goes_on = (tl.abs(excess) > 1e-12) & (now(low) < now(high))
            newton = now(t) - excess / now(rate)
            if norm == 2:
                middle = tl.where(now(t) == 1, now(low), tm.sqrt(now(low) * now(high)))
            else:
                middle = (now(low) + now(high)) * 0.5
            better = tl.where((now(low) < newton) & (newton < now(high)), newton, middle)
            guess = changed(guess, tl.where(goes_on, better, now(t)))
            is_open = changed(is_open, goes_on.to(tl.float64))

    # Whatever is left over comes off the part above `least`, so the point is always inside.
    scale = _clamp(_or(room / now(used), 1), zero, zero + 1)
    for i in range(0, count, BLOCK):
        size, least, most, way = _sizes(
            moved, lower, upper, centre, radius, per_unit, i, count, norm, True
        )
        part = _between(size * now(t) if norm == 2 else size + now(t), least, most)
        part = least + (part - least) * scale
        offset = ((tm.sqrt(part) if norm == 2 else part) * unit).to(real)
        origin = load(centre, i, count)
        there = origin + way * offset
        inward = there - way * tl.abs(there) * half_ulp  # the next float toward the centre
        there = tl.where(tl.abs(there - origin) > offset, inward, there)
        store(moved, i, count, _clamp(there, load(lower, i, count), load(upper, i, count)))


def _sizes(offsets, lower, upper, centre, radius, per_unit, i, count, norm, is_known):
    """Returns an element's share of the norm, the box's limits on that share, and its sign."""
    middle = load(centre, i, count)
    below, above = load(lower, i, count) - middle, load(upper, i, count) - middle
    near, offset = _between(tl.zeros_like(middle), below, above), load(offsets, i, count)
    offset = tl.where(offset * tm.sign(near) < 0, near, offset)
    far = tl.where((offset < 0) | (near < 0), below, above)
    far = tl.where(tl.abs(far) >= radius, INF, far)
    size, least = _measure(offset, per_unit, norm), _measure(near, per_unit, norm)
    most, way = _measure(far, per_unit, norm), tm.sign(tl.where(near == 0, offset, near))
    size, least = kept(size, 1, i, is_known), kept(least, 2, i, is_known)
    return size, least, kept(most, 3, i, is_known), kept(way, 0, i, is_known)


def _measure(x, per_unit, norm):
    size = tl.abs(x).to(tl.float64) * per_unit
    return size * size if norm == 2 else size


def _is_flat(gradient, count, real):
    slope = held(tl.full((), 0, real))
    for i in range(0, count, BLOCK):
        slope = summed(slope, tl.abs(load(gradient, i, count)), i, count)
    return (now(slope) > 0) == 0


def _unblocked(slope, here, low, high, huge):
    is_blocked = tl.where(slope > 0, here >= high, here <= low)
    return tl.where(is_blocked, 0, _between(_or(slope, 0), -huge, huge))


def _next_noise(noise, i, real):
    return _fraction(noise + tm.sqrt((2 * places(i) + 1).to(real)) * GOLDEN)


def _far(flat, drawn, scattered, mirrored):
    return tl.where(flat | (_fraction(drawn * 64) < SCATTERED_SHARE), scattered, mirrored)


def _fraction(x):
    return x - tl.floor(x)


def _clamp(x, low, high):
    return tm.minimum(tm.maximum(x, low), high)


def _between(x, low, high):
    """Clamps faster than `_clamp`, but ignores a bound that is NaN."""
    above_low = tl.where(x < low, low, x)
    return tl.where(above_low > high, high, above_low)


def _or(x, otherwise):
    """Returns `x`, or `otherwise` where `x` is NaN."""
    return tl.where(x == x, x, otherwise)


def bound(
    words: dict[str, Any],
    wrap: Callable[[Any], Any] = lambda function: function,
    constant: Callable[[Any], Any] = lambda number: number,
) -> dict[str, Any]:
    """Adds the functions and numbers of this file and of `steering` to `words`, and returns it.

    Each function gets `words` as its globals, so it uses the caller's `tl`, `load` and so on.
    """
    for name, value in (vars(steering) | globals()).items():
        if isinstance(value, FunctionType) and value is not bound:
            words[name] = wrap(FunctionType(value.__code__, words))
        elif isinstance(value, int | float):
            words[name] = constant(value)
    words["State"] = steering.State
    return words
