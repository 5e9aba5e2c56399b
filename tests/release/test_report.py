"""Audit reports that earlier releases wrote."""

import re
from pathlib import Path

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
    assert (new.ok, new.images, new.splits) == (old.ok, old.images, old.splits)
    # The inverted box was dropped, as an error. Now its corners are swapped.
    swapped = re.search("<name>(.*?)<", Path("damaged/Annotations/train_0009.xml").read_text())[1]
    assert new.boxes == old.boxes + 1
    assert new.class_counts == {**old.class_counts, swapped: old.class_counts[swapped] + 1}
    before, now = ({(p.code, p.severity, p.count) for p in one.problems} for one in (old, new))
    assert before - now == {("box-inverted", "error", 1)} and ("box-inverted", "warning", 1) in now
