"""Keeps sandboxes warm, each with one Python that forks for every program."""
