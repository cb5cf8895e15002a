"""What the benchmarks share that grade a response by rule."""
