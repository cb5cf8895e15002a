"""What can be learnt from finished runs, with no model."""
