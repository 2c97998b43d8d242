"""Speed, memory and learning measurements. See docs/benchmarks.md."""
