"""Times ours, the peers and the limit in one run. See `python -m benchmarks --help`."""
