"""The sandbox port on a Docker daemon."""
