"""Bounds on a recorded computation that hold in real arithmetic and under any rounding."""
