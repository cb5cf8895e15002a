"""Readers of rows. Each yields where a row is, and its JSON text or its fields."""
