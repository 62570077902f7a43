"""Calls the user's models, and reads or edits their layers."""
