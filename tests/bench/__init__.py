"""Benchmarks, each beside its peer or its baseline in the same run. `make bench` runs them, and ARGS chooses."""
