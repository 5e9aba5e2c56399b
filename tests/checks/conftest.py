import pytest

from tests.support.frameworks import FRAMEWORKS, Ignoring, outcome_of


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return FRAMEWORKS[request.param]


@pytest.fixture
def fit(framework, capsys):
    """Train for an epoch with a validator, in each framework."""

    def fit(train, valid=None, model=None, **options):
        return outcome_of(lambda: framework(model or Ignoring(), train, valid, options), capsys)

    return fit


@pytest.fixture(autouse=True)
def _no_deadline(monkeypatch):
    """What is found must not depend on how busy the machine is."""
    monkeypatch.setattr("lit_collate.checks.dataset_checks._PROBE_SECONDS", 60)
    monkeypatch.setattr("lit_collate.checks.dataset_checks._SEARCH_SECONDS", 60)
    monkeypatch.setattr("fastai_ext.bbox_block_checks._MAX_SECONDS", 60)
