"""Checking a finished batch from any loader, and explaining a loader that fails."""
