"""Assert the code of an error or a warning, and the facts that its message names."""

import pytest

from lit_collate import DatasetError, DataWarning


def raises(code, facts=""):
    return pytest.raises(DatasetError, match=rf"(?s)^\[{code}\] (?!.*\[{code}\]).*{facts}")


def warns(code, facts=""):
    return pytest.warns(DataWarning, match=rf"\[{code}\] .*{facts}")
