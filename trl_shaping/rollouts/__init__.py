"""A batch of rollouts, from generation to the log and back. Start with `record.py`. Reading a log needs no torch."""
