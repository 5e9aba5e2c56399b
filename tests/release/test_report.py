"""Audit reports that earlier releases wrote."""

import pytest

import lit_collate as lc
from tests.release import stored

COUNTS = ("ok", "images", "boxes", "splits", "class_counts")
each_release = pytest.mark.parametrize("release", stored.RELEASES)


def open_report(release):
    return lc.Report.from_json((stored.FIXTURES / release / "report.json").read_text("utf-8"))


@each_release
def test_it_opens_with_every_value(release):
    report, old = open_report(release), stored.read_json("report.json", release)
    for name in ("source", *COUNTS):
        assert getattr(report, name) == old[name]
    assert len(old["problems"]) == 5
    stored.assert_holds(
        [
            {name: getattr(problem, name) for name in old["problems"][0]}
            for problem in report.problems
        ],
        old["problems"],
    )


@each_release
def test_it_prints_every_problem(release):
    report = open_report(release)
    for problem in report.problems:
        assert problem.code in str(report) and problem.examples[0] in str(report)


@each_release
def test_it_can_be_stored_and_opened_again(release):
    report = open_report(release)
    assert lc.Report.from_json(report.to_json()) == report


def test_a_new_audit_finds_the_same():
    old, new = open_report("480aec8"), lc.audit(stored.make_damaged(), size=stored.SIZE)
    assert (new.images, new.splits) == (old.images, old.splits)
    assert new.boxes == old.boxes + 1  # the inverted one is no longer dropped
    before, now = ({(p.code, p.count) for p in one.problems} for one in (old, new))
    assert before <= now
