"""Side-by-side timings. `python -m benchmarks.speed` is `make bench`."""
