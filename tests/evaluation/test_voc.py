import pytest

from lit_collate import BatchError, VOCMeanAP

A, B, FAR = [0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60]


def score(found, truth, method="area", **flags):
    metric = VOCMeanAP(3, method)
    scores = [1 / rank for rank in range(1, len(found) + 1)]
    metric.update(
        [{"boxes": found, "labels": [1] * len(found), "scores": scores}],
        [{"boxes": truth, "labels": [1] * len(truth), **flags}],
    )
    return metric.compute()["map"].item()


@pytest.mark.parametrize(
    ("found", "truth", "flags", "expected"),
    [
        ([A, B], [A, B], {}, 1),
        ([A, A, B], [A, B], {}, (1 + 2 / 3) / 2),
        ([FAR, A], [A], {}, 0.5),
        ([[0, 0, 10, 5]], [A], {}, 1),
        ([[0, 0, 10, 4.9]], [A], {}, 0),
        ([B, B, A], [A, B], {"difficult": [0, 1]}, 1),
        ([A], [A, B], {"difficult": [0, 1]}, 1),
        ([[21, 21, 23, 23], A], [A, B], {"iscrowd": [0, 1]}, 1),
        ([], [A], {}, 0),
        ([A], [], {}, 0),
    ],
)
def test_protocol(found, truth, flags, expected):
    assert score(found, truth, **flags) == pytest.approx(expected)


def test_the_eleven_points_are_exact_tenths():
    truth = [[20 * i, 0, 20 * i + 10, 10] for i in range(10)]
    assert score(truth[:3], truth, "voc07") == pytest.approx(4 / 11)


def test_a_label_beyond_the_classes_is_refused():
    with pytest.raises(BatchError, match="label-range.*num_classes=2"):
        VOCMeanAP(2).update(
            [{"boxes": [], "labels": [], "scores": []}], [{"boxes": [A], "labels": [2]}]
        )


@pytest.mark.parametrize(("method", "expected"), [("voc07", 0.268398), ("area", 0.245687)])
def test_padillas_example(real, method, expected):
    def read(path):
        rows = [
            [float(cell) for cell in line.split()[1:]]
            for line in path.read_text().splitlines()
            if line
        ]
        boxes = [[x, y, x + w + 1, y + h + 1] for *_, x, y, w, h in rows]
        return {"boxes": boxes, "labels": [1] * len(rows), "scores": [row[0] for row in rows]}

    metric, folder = VOCMeanAP(2, method, iou_threshold=0.3), real / "metrics/padilla_case_1"
    for path in sorted(folder.glob("gts/*")):
        metric.update([read(folder / "dets" / path.name)], [read(path)])
    assert metric.compute()["map"].item() == pytest.approx(expected, abs=1e-4)
