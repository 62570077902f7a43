"""Ways to raise a problem's margins. None knows whether it serves a constraint or a query."""
