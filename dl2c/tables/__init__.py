"""Reads tables, and runs scikit-learn estimators as models. Training never imports it."""
