"""``python -m lit_collate``."""

from lit_collate.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
