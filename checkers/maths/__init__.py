"""Maths answers, checked by Math-Verify."""
