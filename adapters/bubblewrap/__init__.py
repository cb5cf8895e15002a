"""Warm sandboxes that need no daemon and no root."""
