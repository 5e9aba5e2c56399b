"""One module a format. Each has ``find(tree)``, its annotation files, and ``read(draft, files)``."""
