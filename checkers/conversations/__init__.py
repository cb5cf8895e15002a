"""Reads conversations from rows, in any vendor's format, and writes them out as text."""
