"""Turns formulas into tensors under a logic. The lowering passes, proofs and `project` share it."""
