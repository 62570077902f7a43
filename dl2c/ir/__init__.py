"""The typed SSA form that every stage reads and writes. Shapes describe one sample."""
