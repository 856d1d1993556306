import hashlib
import http.server
import shutil
import threading

import pytest
from builders import write_coco, write_voc

from dape_d2 import DapeError
from dape_d2.data.dataset import data_root
from dape_d2.data.mapper import read_image
from fewshot.protocol import download
from fewshot.protocol.registry import load_benchmark


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, int(self.headers["Range"][6:-1])
        content = (server.folder / self.path[1:]).read_bytes()
        server.starts.append(start)
        if start >= len(content):
            self.send_error(416)
            return
        self.send_response(206 if server.ranges else 200)
        content = content[start if server.ranges else 0 :]
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[: server.limit])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves small stand-ins for every benchmark's files, on loopback."""
    content, folder = tmp_path / "content", tmp_path / "served"
    folder.mkdir()
    for name, part in (("VOCtrainval_06-Nov-2007", "trainval"), ("VOCtest_06-Nov-2007", "test")):
        write_voc(content / name / "VOCdevkit/VOC2007", part, {part: [("dog", 0, 1, 1, 9, 9)]})
        shutil.make_archive(folder / name, "tar", content / name)
    lists = content / "annotations_trainval2017/annotations"
    for part, file in {
        "train2017": lists / "instances_train2017.json",
        "val2017": lists / "instances_val2017.json",
        "train2014": folder / "trainvalno5k.json",
        "val2014": folder / "5k.json",
    }.items():
        write_coco(file, {f"{part}.jpg": [1]}, {1: "person"}, content / part / part)
        shutil.make_archive(folder / part, "zip", content / part)
    shutil.make_archive(folder / lists.parent.name, "zip", lists.parent)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:

        def local(source):
            file = folder / source.url.rsplit("/", 1)[1]
            md5 = source.md5 and hashlib.md5(file.read_bytes()).hexdigest()
            return source._replace(
                url=f"http://127.0.0.1:{server.server_port}/{file.name}", md5=md5
            )

        names = ("voc07", "coco14", "coco17")
        sources = {name: [*map(local, download.SOURCES[name])] for name in names}
        monkeypatch.setattr(download, "SOURCES", sources)
        server.folder, server.starts, server.ranges, server.limit = folder, [], True, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["voc07", "coco14", "coco17"])
def test_a_benchmark_is_laid_out_and_fetched_once(server, name):
    for _ in range(2):
        download.download_benchmark(name, data_root())
    benchmark = load_benchmark(name)
    benchmark.require_everything()
    records = benchmark.train.records + benchmark.test.records
    assert [read_image(record).shape for record in records] == [(48, 64, 3)] * 2
    assert server.starts == [0] * len(download.SOURCES[name])


def test_existing_files_are_kept(server):
    write_voc(data_root() / "VOC2007", "test", {"test": []})
    download.download_benchmark("voc07", data_root())
    assert load_benchmark("voc07").test.records[0]["annotations"] == []


@pytest.mark.parametrize("ranges", [True, False])
def test_a_broken_download_resumes(server, ranges):
    server.limit, server.ranges = 1000, ranges
    with pytest.raises(DapeError, match="again to resume"):
        download.download_benchmark("voc07", data_root())
    assert not (data_root() / "VOC2007").exists()
    server.limit = None
    download.download_benchmark("voc07", data_root())
    assert server.starts == [0, 1000, 0]
    assert len(load_benchmark("voc07").train.records) == 1


def test_a_download_that_stopped_just_before_its_check_is_used(server):
    (data_root() / "archives").mkdir(parents=True)
    shutil.copy(server.folder / "5k.json", data_root() / "archives/5k.json.part")
    download.download_benchmark("coco14", data_root())
    assert len(load_benchmark("coco14").test.records) == 1


@pytest.mark.parametrize("name", ["train2014.zip", "trainvalno5k.json"])
def test_a_corrupted_file_is_refused_and_fetched_afresh(server, name):
    good = (server.folder / name).read_bytes()
    (server.folder / name).write_bytes(good[:-1])
    with pytest.raises(DapeError, match=f"{name} arrived corrupted"):
        download.download_benchmark("coco14", data_root())
    assert not (data_root() / "cocosplit").exists()
    (server.folder / name).write_bytes(good)
    download.download_benchmark("coco14", data_root())
    assert set(server.starts) == {0}


def test_deleted_archives_are_fetched_again_only_for_missing_files(server):
    def fetches():
        server.starts.clear()
        download.download_benchmark("voc07", data_root())
        shutil.rmtree(data_root() / "archives")
        return len(server.starts)

    assert (fetches(), fetches()) == (2, 0)
    (image := data_root() / "VOC2007/JPEGImages/test.jpg").unlink()
    assert fetches() == 1
    assert image.exists()
