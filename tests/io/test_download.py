import hashlib
import io
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lit_collate import VOCDataModule, download_voc
from lit_collate.io import download
from tests.io.codes import raises
from tests.support.files import put, random_set, write_voc


@pytest.fixture
def official(tmp_path, monkeypatch):
    """A loopback server with two small archives, which stand in for the official ones."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            if (data := server.files.get(self.path)) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[:999] if self.path == server.breaks_off else data)

        def log_message(self, *args):
            pass

    def publish(name, split, extra=None):
        images = [
            p._replace(name=f"{split}{i}", split=split) for i, p in enumerate(random_set(0, 3))
        ]
        write_voc(tmp_path / split, images)
        with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
            archive.add(tmp_path / split, "VOCdevkit/VOC2007")
            if extra:
                archive.addfile(extra)
        server.files[f"/voc2007/{name}"] = buffer.getvalue()
        archives["2007"][name] = hashlib.md5(buffer.getvalue()).hexdigest()

    server, archives = HTTPServer(("127.0.0.1", 0), Handler), {"2007": {}}
    server.files, server.requests, server.breaks_off, server.publish = {}, [], None, publish
    server.url = f"http://127.0.0.1:{server.server_port}"
    publish("trainval.tar", "train")
    publish("test.tar", "test")
    monkeypatch.setattr(download, "ARCHIVES", archives)
    monkeypatch.setattr(download, "HOST", server.url)
    threading.Thread(
        target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True
    ).start()
    yield server
    server.shutdown()
    server.server_close()


def test_the_data_module_downloads_once(official, tmp_path):
    for _ in range(2):
        data = VOCDataModule(tmp_path / "root", download=True)
        data.prepare_data()
        assert len(data.get_dataset("test")) == 3 and data.num_classes == 4
    assert len(official.requests) == 2


def test_a_download_for_the_classes_says_what_it_is_doing(official, tmp_path, caplog):
    for _ in range(2):
        assert len(VOCDataModule(tmp_path / "root", download=True).classes) == 4
    assert caplog.text.count(f"Downloading it from {official.url}") == 1


def test_an_interrupted_download_leaves_nothing_finished_and_can_go_on(official, tmp_path):
    official.breaks_off = "/voc2007/test.tar"
    with raises("download-failed", "mirror="):
        download_voc(tmp_path / "root")
    assert not (tmp_path / "root/VOCdevkit").exists() and not list(tmp_path.rglob("test.tar*"))
    official.breaks_off = None
    assert (download_voc(tmp_path / "root") / "VOCdevkit/VOC2007/ImageSets/Main/test.txt").exists()
    assert official.requests.count("/voc2007/trainval.tar") == 1


def test_a_wrong_checksum_is_refused(official, tmp_path):
    official.files["/voc2007/test.tar"] += b"x"
    with raises("download-failed", "checksum"):
        download_voc(tmp_path / "root")
    assert not (tmp_path / "root/VOCdevkit").exists()


@pytest.mark.parametrize(
    ("name", "kind"), [("../../../out", tarfile.REGTYPE), ("link", tarfile.SYMTYPE)]
)
def test_unsafe_entries_are_refused(official, tmp_path, name, kind):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, ".."
    official.publish("test.tar", "test", entry)
    with raises("download-failed", name):
        download_voc(tmp_path / "root")
    assert not (tmp_path / "out").exists()


def test_mirrors(official, tmp_path):
    for path, data in list(official.files.items()):
        official.files[path.replace("/voc2007", "/flat")] = data
        put(tmp_path / "disk" / path.rpartition("/")[2], official.files.pop(path))
    for i, mirror in enumerate(
        [f"{official.url}/flat/", tmp_path / "disk", tmp_path / "disk/test.tar"]
    ):
        assert len(list(download_voc(tmp_path / str(i), mirror=mirror).rglob("*.xml"))) == 6
    assert len(list((tmp_path / "disk").iterdir())) == 2


def test_only_the_years_asked_for_are_read(tmp_path):
    for year, count in (("2007", 4), ("2012", 7)):
        write_voc(tmp_path / f"VOCdevkit/VOC{year}", random_set(0, count))
    for years, count in (("2007", 4), (2012, 7), ((2007, 2012), 11)):
        data = VOCDataModule(tmp_path, years=years, splits={"train": "trainval"})
        assert len(data.get_dataset("train")) == count
