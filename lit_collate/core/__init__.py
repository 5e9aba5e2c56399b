"""Samples, batches, the square resize and the rules for a valid box. No framework."""
