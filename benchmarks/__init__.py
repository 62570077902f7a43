"""Times dl2c beside hand-written code, in one run. See docs/performance.md."""
