"""A model as a graph of ATen operations, and the rewrites of it that a search runs in its place."""
