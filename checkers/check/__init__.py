"""A plain function as a benchmark or a reward."""
