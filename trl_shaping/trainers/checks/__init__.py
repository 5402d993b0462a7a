"""Mistakes that would make a run differ from what its user meant."""
