"""An audit report that release 0.1.0 wrote."""

import pytest

from lit_collate import Problem, Report
from tests.release import stored


@pytest.fixture
def report():
    return Report.from_json((stored.FIXTURES / "report.json").read_text("utf-8"))


def test_it_opens_with_every_value(report):
    old = stored.read_json("report.json")
    for name in ("ok", "source", "images", "boxes", "splits", "class_counts"):
        assert getattr(report, name) == old[name]
    assert len(report.problems) == 5
    assert report.problems == [
        Problem(p["code"], p["severity"], p["message"], p["count"], tuple(p["examples"]))
        for p in old["problems"]
    ]


def test_it_prints_the_same_text(report):
    assert f"{report}\n" == (stored.FIXTURES / "report.txt").read_text("utf-8")


def test_it_can_be_stored_and_opened_again(report):
    assert Report.from_json(report.to_json()) == report
