"""The engine beside its peers. Each module prints ratios from one run: `make bench ONLY=NAME`."""
