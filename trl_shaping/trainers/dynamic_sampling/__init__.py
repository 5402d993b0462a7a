"""Replacing the groups that have no signal with groups of new prompts."""
