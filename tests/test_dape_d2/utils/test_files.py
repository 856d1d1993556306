import hashlib
import os

from dape_d2.utils import files


def test_kept_hashes_spare_reading_but_never_outlive_a_change(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CLOCK_TICK_NS", 0)
    reads, hash_file = [], files.hash_file
    monkeypatch.setattr(files, "hash_file", lambda path: reads.append(path) or hash_file(path))
    file = tmp_path / "image"
    for content in (b"old", b"new"):
        before = file.stat().st_ctime_ns if file.exists() else 0
        while not file.exists() or file.stat().st_ctime_ns == before:
            file.write_bytes(content)
            os.utime(file, (0, 0))  # as a copy that preserves times would
        for _ in range(2):
            assert files.hash_files([str(file)]) == [hashlib.sha256(content).hexdigest()]
    assert len(reads) == 2
