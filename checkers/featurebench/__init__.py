"""FeatureBench: patches from coding agents, graded by running tests in containers."""
