"""Errors, warnings and their codes. Each code is defined beside the check that finds it."""
