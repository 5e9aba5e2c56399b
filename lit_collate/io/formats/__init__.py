"""The file formats, one module each. Their table is in `detect`."""
