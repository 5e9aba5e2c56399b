"""Printing text that came from users' files."""

import logging
import sys

from lit_collate.problems.messages import printable


def print_to_stdout(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def print_to_stderr(message: str) -> None:
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_to_stderr(f"note: {record.getMessage()}")
