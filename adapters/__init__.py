"""One module or package for each outside system. The engine finds them through entry points."""
