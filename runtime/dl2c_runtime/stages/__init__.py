"""Runs the arithmetic between model calls, as torch code, a loop kernel or a Triton kernel."""
