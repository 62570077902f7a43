"""Replays a search's step or evaluation as a CUDA graph. A run on a CPU never imports this."""
