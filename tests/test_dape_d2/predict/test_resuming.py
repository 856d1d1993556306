import gc
import json
import resource
import shutil
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp

import pytest
import torch
from blobs import blob_predictor
from clips import picture, write_clip, write_mixed_inputs
from detectron2.structures import Instances
from PIL import Image

from dape_d2 import DapeError
from dape_d2.predict.media import Annotator
from dape_d2.predict.outputs import plan_outputs

JOURNAL = "predictions.partial.jsonl"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mixed_inputs()
    Image.fromarray(picture(2)).save("in/f.png")


def run(out="out", hook=None, overwrite=False, predictor=None, threshold=0.5, tiles=True):
    """Returns how many images the model saw. `hook` gets that number before each."""
    predictor, seen = predictor or blob_predictor(masks=True), [0]

    def count(*_):
        if hook:
            hook(seen[0])
        seen[0] += 1

    predictor.model.register_forward_pre_hook(count)
    Annotator(predictor, threshold, tiles).run(plan_outputs([Path("in")], Path(out)), overwrite)
    return seen[0]


def interrupt(after, **options):
    def stop(count):
        if count == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(hook=stop, **options)


def files(out="out"):
    return {str(p.relative_to(out)): p.read_bytes() for p in Path(out).rglob("*") if p.is_file()}


def test_an_interrupted_run_goes_on_to_the_same_files_without_repeating_work():
    total = run("whole")
    assert total == len(json.loads(files("whole")["predictions.json"])["images"]) >= 9
    for after in range(total):
        interrupt(after, out=f"out{after}")
        assert run(f"out{after}") == total - after
        assert files(f"out{after}") == files("whole")


def test_whatever_a_kill_leaves_leads_to_the_same_files(monkeypatch):
    """A copy of the folder is taken around each rename, and given half a line more."""
    replace, copies = Path.replace, []

    def watched(source, target):
        copies.append(shutil.copytree("out", f"copy{len(copies)}"))
        replace(source, target)
        copies.append(shutil.copytree("out", f"copy{len(copies)}"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", watched)
        run()
    assert len(copies) == 16
    for copy in copies:
        if (journal := Path(copy, JOURNAL)).exists():
            journal.write_bytes(journal.read_bytes() + b'{"file": "in')
        run(copy)
        assert files(copy) == files()


def test_a_finished_run_stays_as_it_is_and_takes_up_new_and_mended_files():
    run()
    before = files()
    assert run() == 0 and files() == before
    shutil.copy("in/a.png", "in/b.jpg")
    shutil.copy("in/a.png", "in/0.png")
    Path("out/d.mp4").unlink()
    assert run() == 2
    total = run("fresh")
    assert files() == files("fresh")
    assert run(overwrite=True) == total


def with_weights():
    predictor = blob_predictor(masks=True)
    predictor.model.register_buffer("weight", torch.ones(1))
    return predictor


CHANGES = {
    "another model": lambda: {"predictor": with_weights()},
    "of another model": lambda: {
        "predictor": blob_predictor("INPUT.MIN_SIZE_TEST", 90, masks=True)
    },
    "threshold 0.5, not 0.2": lambda: {"threshold": 0.2},
    "tiles True, not False": lambda: {"tiles": False},
    "a.png has changed": lambda: shutil.copy("in/f.png", "in/a.png") and None,
    "d.mp4 has changed": lambda: write_clip("in/d.mp4", [0, 2, 5]) and None,
    "not among the inputs": lambda: Path("in/a.png").rename("in/a.tif") and None,
    "taken the name of a.jpg": lambda: shutil.copy("in/f.png", "in/a.bmp") and None,
}


@pytest.mark.parametrize("cause", CHANGES)
@pytest.mark.parametrize("finished", [False, True])
def test_results_of_another_model_or_settings_or_inputs_are_never_taken_up(cause, finished):
    run() if finished else interrupt(5)
    before, options = files(), CHANGES[cause]() or {}
    with pytest.raises(DapeError, match=f"{cause}.*--overwrite"):
        run(**options)
    assert files() == before
    interrupt(2, overwrite=True, **options)
    options = CHANGES[cause]() if "model" in cause else options  # a model without that hook
    assert run(overwrite=True, **options) + 2 == run("fresh", **options)
    assert files() == files("fresh")


@pytest.mark.parametrize("name", ["f.jpg", "c.pages/1.jpg", "predictions.json"])
def test_a_file_of_the_users_is_not_replaced(name):
    (file := Path("out", name)).parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(DapeError, match=f"{name} exists"):
        run()
    assert files() == {name: b"mine"}


def test_a_second_run_on_one_folder_is_refused():
    def second(count):
        if count in (1, 2):
            with pytest.raises(DapeError, match="Another `dape predict` is writing to out"):
                run(overwrite=True)

    assert run(hook=second) == run("alone")
    assert files() == files("alone")


@contextmanager
def room_for(size):
    """No file can grow past this size. As on a full disk, a write is first cut short."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("name", ["a.jpg", "d.mp4", JOURNAL, "predictions.json"])
def test_a_full_disk_is_named_and_leaves_no_cut_file(name):
    if name != "a.jpg":
        for file in Path("in").glob("[!d]*"):
            file.unlink()
    run("whole")
    whole = files("whole")
    if name == "predictions.json":  # only it is larger than this
        shutil.copytree("whole", "out")
    size = {JOURNAL: 600}.get(name) or len(whole[name]) - 9
    with room_for(size), pytest.raises(DapeError, match=f"{name}: File too large.*to go on"):
        run()
    assert all(content == whole[n] for n, content in files().items() if n != JOURNAL)
    run()
    assert files() == whole


# pycocotools warns for each mask that it decodes, and pytest would keep every warning.
@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools.mask")
def test_results_are_not_kept_in_memory():
    def crowd(model, inputs, outputs):
        """Entries far larger than the noise in the peak."""
        return [{"instances": Instances.cat([outputs[0]["instances"]] * 100)}]

    def peak(frames):
        shutil.rmtree("in"), Path("in").mkdir()
        write_clip("in/a.mkv", range(frames), "ffv1", size=(64, 160))
        predictor = blob_predictor(masks=True)
        predictor.model.register_forward_hook(crowd)
        gc.freeze()  # so that whole collections are quick
        tracemalloc.start()
        run(mkdtemp(dir="."), lambda _: gc.collect(), predictor=predictor)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        gc.unfreeze()
        return size

    # Caches and the interpreter's own tables grow only once.
    assert min(peak(24), peak(24)) < peak(4) + 20 * 30_000  # an entry takes over 60 kB
