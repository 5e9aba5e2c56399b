"""What decides a file's encoding: a byte-order mark, then the option, then XML's declaration."""

import json

import pytest

from lit_collate import read_dataset
from tests.io.codes import raises
from tests.support.files import put, put_image, voc_xml

pytestmark = pytest.mark.filterwarnings("error")


def coco(name):
    document = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 1, 8, 8]}],
        "categories": [{"id": 1, "name": name}],
    }
    return json.dumps(document, ensure_ascii=False)


FILES = {
    "a.xml": lambda name: voc_xml([(name, (1, 1, 9, 9))]),
    "x.json": coco,
    "x.csv": lambda name: f"a.jpg,1,1,9,9,{name}",
    "classes.txt": lambda name: name,
    "data.yaml": lambda name: f"names: [{name}]",
}


@pytest.fixture
def classes(tmp_path):
    def classes(file, content, **options):
        put_image(tmp_path / "a.jpg")
        if file in ("classes.txt", "data.yaml"):
            put(tmp_path / "a.txt", "0 .5 .5 .5 .5")
        put(tmp_path / file, content)
        return read_dataset(tmp_path, **options).classes[1:]

    return classes


@pytest.mark.parametrize("file", FILES)
def test_a_given_encoding_decides_even_if_the_bytes_are_valid_utf_8(classes, file):
    assert "猫".encode("gbk").decode() == "è"
    assert classes(file, FILES[file]("猫").encode("gbk"), encoding="gbk") == ["猫"]


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_wins_over_a_given_encoding(classes, file, saved_as):
    assert classes(file, FILES[file]("é").encode(saved_as), encoding="cp1252") == ["é"]


def declaring(encoding, name):
    return f'<?xml version="1.0" encoding="{encoding}"?>\n' + FILES["a.xml"](name)


@pytest.mark.parametrize(
    ("declared", "saved_as", "given", "name"),
    [
        ("GB2312", "gb2312", None, "猫"),
        ("ISO-8859-1", "latin-1", None, "é"),
        ("utf-16", "utf-8", None, "é"),
        ("latin-1", "utf-8-sig", None, "é"),
        ("utf-8", "gbk", "gbk", "猫"),
    ],
)
def test_an_xml_declaration_counts_if_nothing_else_decides(
    classes, declared, saved_as, given, name
):
    assert classes("a.xml", declaring(declared, name).encode(saved_as), encoding=given) == [name]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_undecodable_text_is_refused_with_its_line(classes, line_end):
    with raises("unreadable-annotation", "classes.txt, line 3.*encoding="):
        classes("classes.txt", line_end.join(["cat", "dog", "crème"]).encode("cp1252"))


def test_an_unknown_declared_encoding_is_refused(classes):
    with raises("unreadable-annotation", "ANSI.*encoding="):
        classes("a.xml", declaring("ANSI", "cat"))


@pytest.mark.parametrize("encoding", [None, "gbk"])
@pytest.mark.parametrize("empty", [b"", b"\n", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_yolo_label_file_is_background_quietly(tmp_path, caplog, empty, encoding):
    for stem, content in (("a", "0 .5 .5 .5 .5"), ("b", empty)):
        put_image(tmp_path / f"{stem}.jpg")
        put(tmp_path / f"{stem}.txt", content)
    dataset = read_dataset(tmp_path, encoding=encoding)
    assert [len(target["boxes"]) for _, target in dataset] == [1, 0] and not caplog.records
