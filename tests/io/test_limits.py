"""Input past each limit is refused, in a process with a cap on its memory and its time."""

import json
import os
import struct
import subprocess
import sys
import zlib

import pytest

from tests.support.files import put, put_image, voc_xml

READ_ALL = """
import json, resource, sys
from pathlib import Path
from lit_collate import DatasetError, read_dataset
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
messages = {}
for folder in Path(sys.argv[1]).iterdir():
    try:
        list(read_dataset(folder))
    except DatasetError as error:
        messages[folder.name] = str(error)
print(json.dumps(messages))
"""


def huge_png(side):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(header)
        + chunk(b"IDAT" + zlib.compress(b"\0" * 99))
        + chunk(b"IEND")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is set from /proc")
def test_limits(tmp_path):
    entities = "".join(f'<!ENTITY e{i} "{f"&e{i - 1};" * 10}">' for i in range(1, 10))
    aliases = "a0: &a0 [x]\n" + "".join(
        f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 30)
    )
    many_classes = "".join(f"{i % 9}.jpg,1,1,9,9,c{i}\n" for i in range(100_001))
    shape = {"label": "cat", "points": [[1, 1], [9, 9]]}
    cvat = '<annotations><image name="a.jpg">{}</image></annotations>'
    createml = {"image": "a.jpg", "annotations": [{"coordinates": {}}] * 100_001}
    jsonl = {"file_name": "a.jpg", "objects": [{"bbox": [1, 1, 9, 9], "label": 0}] * 100_001}
    cases = {
        "entities": (
            "a.xml",
            f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e9;</annotation>',
            "entities",
        ),
        "xml-depth": (
            "a.xml",
            "<annotation>" + "<a>" * 10**5 + "</a>" * 10**5 + "</annotation>",
            "nested",
        ),
        "xml-tags": ("a.xml", "<annotation>" + "<a/>" * 3 * 10**6 + "</annotation>", "tags"),
        "xml-size": ("a.xml", "<annotation>", "limit"),
        "json-depth": ("x.json", '{"annotations": [], "x": ' + "[" * 10**6, "nested"),
        "json-size": ("x.json", '{"annotations": [', "limit"),
        "yaml-tag": ("data.yaml", "names: !!python/object/apply:os.getcwd []", "tags are refused"),
        "yaml-depth": ("data.yaml", "names: " + "[" * 10**5, "nested"),
        "yaml-aliases": ("data.yaml", aliases + "names: *a29", "names must be"),
        "boxes": ("a.txt", "0 .5 .5 .1 .1\n" * 100_001, "100,000 boxes"),
        "long-label-file": ("a.txt", "0 .5 .5 .1 .1\n" * 2_300_000, "100,000 boxes"),
        "yaml-names": ("data.yaml", f"names: [{','.join(map(str, range(100_001)))}]", "classes"),
        "yaml-count": ("data.yaml", "nc: 100001", "classes"),
        "csv-names": ("b.csv", many_classes, "100,000 classes"),
        "csv-boxes": ("b.csv", "a.jpg,1,1,9,9,cat\n" * 100_001, "100,000 boxes"),
        "voc-boxes": ("a.xml", voc_xml([("cat", (1, 1, 9, 9))] * 100_001), "100,000 boxes"),
        "labelme-boxes": ("a.json", json.dumps({"shapes": [shape] * 100_001}), "100,000 boxes"),
        "labelme-depth": ("a.json", '{"shapes": ' + "[" * 10**6, "nested"),
        "cvat-boxes": ("x.xml", cvat.format("<box/>" * 100_001), "100,000 boxes"),
        "createml-boxes": ("x.json", json.dumps([createml]), "100,000 boxes"),
        "jsonl-boxes": ("metadata.jsonl", json.dumps(jsonl), "100,000 boxes"),
        "class-number": ("a.txt", "999999999 .5 .5 .1 .1", "class number"),
        "pixels": ("a.xml", voc_xml([]), "pixels"),
        "more-pixels": ("a.xml", voc_xml([]), "pixels"),
    }
    for name, (file, content, _) in cases.items():
        put_image(tmp_path / name / "a.jpg")
        put(tmp_path / name / file, content)
    os.truncate(tmp_path / "xml-size/a.xml", 2**26)
    os.truncate(tmp_path / "json-size/x.json", 5 * 2**30)
    put(tmp_path / "pixels/a.jpg", huge_png(20_001))
    put(tmp_path / "more-pixels/a.jpg", huge_png(100_000))

    run = subprocess.run(
        [sys.executable, "-c", READ_ALL, tmp_path], capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr
    messages = json.loads(run.stdout)
    for name, (_, _, words) in cases.items():
        assert words in messages[name].replace(str(tmp_path / name), ""), name
