import functools
import hashlib
import http.server
import tarfile
import threading

import pytest
from builders import write_voc

from dape_d2 import DapeError
from dape_d2.data.dataset import data_root
from fewshot.protocol import download
from fewshot.protocol.registry import load_benchmark

DOG = [("dog", 0, 1, 1, 30, 30)]


def write_2007(root):
    write_voc(root / "VOC2007", "trainval", {f"00{index}": DOG for index in range(10)})
    write_voc(root / "VOC2007", "test", {"100": DOG})


def test_voc_never_falls_back_to_2007_alone():
    write_2007(data_root())
    with pytest.raises(DapeError, match=r"(?s)VOC2012.*`dape data download voc`.*voc07"):
        load_benchmark("voc")
    write_voc(data_root() / "VOC2012", "trainval", {"2008_1": DOG})
    assert [len(load_benchmark(name).train.records) for name in ("voc", "voc07")] == [11, 10]


@pytest.mark.parametrize(
    ("number", "novel"),
    [
        (1, "bird bus cow motorbike sofa"),
        (2, "aeroplane bottle cow horse sofa"),
        (3, "boat cat motorbike sheep sofa"),
    ],
)
def test_voc_splits(number, novel):
    write_2007(data_root())
    split, dev = (load_benchmark(name).split(number) for name in ("voc07", "voc07-dev"))
    assert split.novel == tuple(novel.split())
    assert len(split.base) == len(set(split.base) - set(split.novel)) == 15
    assert sorted(dev.base + dev.novel) == list(split.base)


def test_dev_benchmark_tests_on_held_out_training_images():
    write_2007(data_root())
    dev = load_benchmark("voc07-dev")
    train, test = (
        {record["image_id"] for record in part.records} for part in (dev.train, dev.test)
    )
    assert test == {"000", "005"}
    assert len(train - test) == len(train) == 8


@pytest.fixture
def archive(tmp_path):
    """A small VOC archive on a local server."""
    write_2007(tmp_path / "VOCdevkit")
    with tarfile.open(file := tmp_path / "voc.tar", "w") as tar:
        tar.add(tmp_path / "VOCdevkit", "VOCdevkit")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/voc.tar"
        yield download.Archive(url, hashlib.md5(file.read_bytes()).hexdigest())
        server.shutdown()


def test_download_lays_out_the_benchmark_and_keeps_existing_files(archive, monkeypatch):
    monkeypatch.setitem(download.ARCHIVES, "voc07", [archive])
    write_voc(data_root() / "VOC2007", "test", {"100": []})
    download.download_benchmark("voc07", data_root())
    benchmark = load_benchmark("voc07")
    assert len(benchmark.train.records) == 10
    assert benchmark.test.records[0]["annotations"] == []


def test_download_refuses_a_wrong_checksum(archive, monkeypatch):
    monkeypatch.setitem(download.ARCHIVES, "voc07", [archive._replace(md5="0" * 32)])
    with pytest.raises(DapeError, match="corrupted"):
        download.download_benchmark("voc07", data_root())
    assert not (data_root() / "VOC2007").exists()
