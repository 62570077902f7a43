"""Records a model as a graph of ATen operations, and rewrites that graph for a search to run."""
