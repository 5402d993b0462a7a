"""Weak and strong reasoning traces, from endpoints, local models and files."""
