"""The adapters for Lightning."""
