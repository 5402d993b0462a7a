"""The teacher of a method such as `distill`. It gives its log-prob of each sampled token, once for each batch."""
