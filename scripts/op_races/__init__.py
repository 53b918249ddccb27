"""One module for each op that scripts/bench_ops.py races, and what they share."""
