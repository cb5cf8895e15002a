"""Where a response to grade comes from: a model, a file, a run's folder or its own row."""
