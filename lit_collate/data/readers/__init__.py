"""One module a format. Each has ``find(tree)`` and ``read(draft, files)``."""
