"""The benchmarks of docs/benchmarks.md. `run` compares tqasync's speed with that of its peers."""
