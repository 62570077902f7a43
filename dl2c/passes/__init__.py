"""Passes from a checked formula to a loss. Each is one file, with valid IR in and out."""
