"""Generated Python against its tests."""
