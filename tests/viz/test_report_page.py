import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from lit_collate import Problem, Report, audit
from lit_collate.viz import report_page
from lit_collate.viz.distributions import SIZE_STEPS, Distributions
from lit_collate.viz.drawing import as_pil
from lit_collate.viz.illustrations import Illustration, ShownBox, ShownImage
from tests.support.files import put, put_image, voc_xml


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def find(self, name, kind=None):
        return [one for tag, one in self.tags if tag == name and kind in (None, one.get("class"))]


def illustrated(images, name="a"):
    problem = Problem("some-code", "error", f"{name}. {name}", examples=(name, name + "2"))
    counts = Distributions({name: {name: 1}}, [1] * len(SIZE_STEPS), [[1]], None)
    shown = {problem.message: [Illustration(name, [image]) for image in images]}
    return Report(
        name, 1, 1, {name: 1}, {name: 1}, [problem], illustrations=shown, distributions=counts
    )


@pytest.mark.parametrize("as_loader", [False, True])
def test_the_box_at_fault_is_drawn_on_its_paint(as_loader):
    image = torch.zeros(3, 300, 600)
    image[0, 30:90, 400:500] = 1
    boxes = torch.tensor([[10.0, 200, 90, 280], [500, 30, 400, 90]])
    samples = [(image, {"boxes": boxes, "labels": torch.tensor([1, 2])})]
    loader = DataLoader(samples, collate_fn=lambda batch: tuple(zip(*batch)))
    report = audit(loader if as_loader else samples)
    page = Page(report.to_html())
    (shown,), (fault,) = page.find("image"), page.find("rect", "lc-fault")
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(shown["href"].partition(",")[2]))))
    ys, xs = np.nonzero(pixels[..., 0] > 128)
    zoom = float(shown["width"]) / pixels.shape[1]
    start = np.array([xs.min(), ys.min()]) * zoom + [float(shown["x"]), float(shown["y"])]
    painted = [*start, np.ptp(xs) * zoom, np.ptp(ys) * zoom]
    drawn = [float(fault[key]) for key in ("x", "y", "width", "height")]
    assert drawn == pytest.approx(painted, abs=2) and len(page.find("rect", "lc-label")) == 1
    assert sum(report.distributions.sizes) == 2


def test_names_stay_text_and_nothing_is_fetched():
    name = '"><script src=//x></script>{{ 1 }} 猫 \u202e\udcff'
    image = ShownImage.of_image(name, as_pil(torch.rand(1, 8, 8)), [ShownBox([1, 1, 4, 4], name)])
    report = illustrated([image._replace(split=name)], name)
    for html in (report.to_html(), report._repr_html_()):
        page = Page(html)
        assert html.isascii() and name[:-2] + r"\u202e\udcff" in page.text
        assert not page.find("script") and not re.search(r"url\(|@import", html)
        links = [one[key] for _, one in page.tags for key in ("src", "href") if key in one]
        assert links and all(link.startswith("data:") for link in links)


def test_a_notebooks_styles_are_left_alone():
    page = Page(html := Report("a")._repr_html_())
    assert not page.find("body")
    css = re.sub(r"/\*.*?\*/", "", html.split("style>")[1], flags=re.DOTALL)
    assert all(".lc-report" in rule for rule in re.findall(r"^(\S.*)\{", css, re.MULTILINE))


def test_the_size_is_bounded(monkeypatch):
    monkeypatch.setattr(report_page, "_BYTES_FOR_IMAGES", 200_000)
    noise = ShownImage.of_image(
        "a", as_pil(torch.rand(3, 400, 400)), [ShownBox([0, 0, 9, 9])] * 5000
    )
    report = illustrated([noise] * 20, "long" * 100_000)
    report.class_counts = {str(label): label for label in range(20_000)}
    assert len(html := report.to_html()) < 700_000 and Page(html).find("image")


def test_images_are_read_only_for_the_html_and_may_be_gone(tmp_path):
    put_image(tmp_path / "a.jpg")
    put(tmp_path / "a.xml", voc_xml([("cat", (3, 3, 20, 20))] * 2))
    report = audit(tmp_path)
    assert Page(report.to_html()).find("rect", "lc-fault")
    (tmp_path / "a.jpg").unlink()
    for one in (report, Report.from_json(report.to_json())):
        page = Page(one.to_html())
        assert not page.find("image") and "duplicate-box" in page.text and "a.jpg" in page.text


def test_sizes_are_at_the_training_size_and_places_by_rows():
    boxes = np.array([[900, 0, 1000, 50], [np.nan] * 4])
    counts = Distributions.of_boxes(boxes, np.array([[500, 1000]] * 2), (100, 100))
    assert counts.sizes[SIZE_STEPS.index(4)] == sum(counts.sizes) == counts.places[0][-1] == 1
