"""Plumbing that the other parts share. It imports none of them."""
