"""Where a searched variable may lie: a box, and one file for each kind of restriction on it."""
