"""The one search engine: its state, and how constraints, audits and queries spend their budgets."""
