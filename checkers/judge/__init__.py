"""The user's own rubric over their own rows."""
