"""Samples, batches, geometry and the rules for a valid box. It imports no other package."""
