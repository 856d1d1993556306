import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from builders import BRIEF, SMALL_VIT, changed_stages, config, random_model
from detectron2.engine import DefaultPredictor
from PIL import Image

import fewshot
from dape_d2 import DapeError
from dape_d2.data.dataset import Dataset
from dape_d2.data.mapper import read_image
from dape_d2.engine.trainer import Trainer
from dape_d2.modeling import FrozenViT
from dape_d2.utils.files import hash_file
from dape_d2.weights import read_weights
from fewshot.methods import finetune, method
from fewshot.methods.loading import method_files
from fewshot.pipeline import steps
from fewshot.pipeline.stage import with_ancestors
from fewshot.protocol.benchmark import Part, hold_out
from fewshot.protocol.demo import NOVEL


@pytest.fixture
def trainings(monkeypatch):
    """The data set of every training, in order."""
    seen, train = [], method.train
    for module in (method, finetune):
        monkeypatch.setattr(
            module, "train", lambda cfg, data, *more: seen.append(data) or train(cfg, data, *more)
        )
    return seen


def models(sweep):
    return [file.read_bytes() for file in sorted(sweep.out.rglob("model.safetensors"))]


def test_sweeps_repeat_exactly_and_reruns_reuse_everything(sweep, trainings, tmp_path):
    results, other = sweep.run(), replace(sweep, out=tmp_path / "b")
    assert len(trainings) == 3
    assert replace(sweep).run() == results
    assert len(trainings) == 3
    assert replace(other, seeds=[1]).run() == results[1:]
    assert other.run() == results
    assert models(other) == models(sweep)
    assert len(set(models(sweep))) == 3


@pytest.mark.parametrize(("setting", "num_classes"), [("generalized", 9), ("novel", 3)])
def test_novel_boxes_reach_training_only_as_shots(sweep, trainings, setting, num_classes):
    (result,) = replace(sweep, seeds=[0], setting=setting).run()
    base, shots = (
        Counter(data.classes[a["category_id"]] for r in data.records for a in r["annotations"])
        for data in trainings
    )
    assert len(base) == 6
    assert not set(base) & set(NOVEL)
    assert list(shots.values()) == [2] * num_classes
    assert set(result.per_class) == set(shots) >= set(NOVEL)


def test_tfas_loading_gives_each_box_its_own_record(sweep, trainings):
    replace(sweep, seeds=[0], overrides=[*BRIEF, "ADAPT.RECORD_PER_BOX", "True"]).run()
    records = trainings[1].records
    assert [len(record["annotations"]) for record in records] == [1] * 18
    assert len({record["file_name"] for record in records}) < 18


@pytest.mark.parametrize("name", ["model.safetensors", "shots.json", "result.json", ".done"])
def test_a_truncated_file_is_made_again(sweep, name):
    sweep = replace(sweep, seeds=[0])
    results, weights = sweep.run(), models(sweep)
    for file in sweep.out.rglob(name):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert replace(sweep).run() == results
    assert models(sweep) == weights


def test_failed_evaluation_costs_no_training(sweep, trainings, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(steps, "evaluate", lambda *_: 1 / 0)
        assert [run.error for run in sweep.run()] == ["ZeroDivisionError: division by zero"] * 2
    assert [s.done for s in with_ancestors(sweep.stages)] == [True, *[True, True, False] * 2]
    assert len(replace(sweep).run()) == 2
    assert len(trainings) == 3


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("SOLVER.BASE_LR", "0.1", "bat"),
        ("MODEL.PRECISION", "bf16", "bat"),
        ("ADAPT.BASE_LR", "0.1", "at"),
        ("INPUT.MIN_SIZE_TEST", "96", "t"),
        ("DATALOADER.NUM_WORKERS", "3", ""),
        ("LORA.RANK", "3", ""),
        ("META.WAYS", "3", ""),
        ("ADAPT.DOUBT_LEVEL", "0.5", ""),
        ("MODEL.MASK_DAPE.DIM", "8", ""),
    ],
)
def test_a_changed_setting_reruns_only_what_depends_on_it(sweep, key, value, expected):
    assert changed_stages(sweep, replace(sweep, overrides=[*BRIEF, key, value])) == expected


def test_stages_follow_the_content_of_files_not_their_place(sweep, tmp_path):
    benchmark, root = (
        sweep.benchmark,
        Path(shutil.copytree(sweep.benchmark.root, tmp_path / "copy")),
    )

    def moved(**changes):
        parts = {
            name: Dataset(
                part.classes,
                [
                    r | {"file_name": str(root / Path(r["file_name"]).name)} | changes
                    for r in part.records
                ],
            )
            for name, part in (("train", benchmark.train), ("test", benchmark.test))
        }
        parts = {f"{name}_part": Part(lambda data=data: data) for name, data in parts.items()}
        return replace(sweep, benchmark=replace(benchmark, root=root, **parts))

    assert changed_stages(sweep, moved()) == ""
    assert changed_stages(sweep, moved(width=129)) == "bsat"
    Image.new("RGB", (128, 128)).save(root / "0000.jpg")  # a test image
    assert changed_stages(sweep, moved()) == "t"
    shutil.copy(root / "0009.jpg", root / "0005.jpg")
    assert changed_stages(sweep, moved()) == "bat"


def test_a_model_that_learned_from_a_test_image_is_no_base_model(sweep):
    sweep.runs[0].base.run()
    train, test = sweep.benchmark.train, sweep.benchmark.test
    base = sweep.benchmark.split(1).base
    index = next(i for i, r in enumerate(train.select(base).records) if r["annotations"])
    rest = Dataset(train.classes, [r for i, r in enumerate(train.records) if i != index])
    test = Dataset(test.classes, [*test.records, train.records[index]])
    other = replace(sweep.benchmark, train_part=Part(lambda: rest), test_part=Part(lambda: test))
    with pytest.raises(DapeError, match="was trained on 1 test images"):
        replace(sweep, benchmark=other, base=sweep.runs[0].base.folder).run()


def test_a_sweeps_models_keep_the_datas_class_ids(sweep):
    train = replace(sweep.benchmark.train, class_ids=tuple(range(0, 63, 7)))
    sweep = replace(sweep, benchmark=replace(sweep.benchmark, train_part=Part(lambda: train)))
    replace(sweep, seeds=[0]).run()
    for stage in sweep.stages[0].parents:
        model = fewshot.load(stage.folder / "model")
        assert model.class_ids == tuple(7 * train.classes.index(name) for name in model.classes)


def starting_from(sweep, file, **checkpoint):
    torch.save(checkpoint, file)
    return replace(sweep, overrides=[*BRIEF, "MODEL.WEIGHTS", str(file)])


def test_changed_starting_weights_rerun_the_base(sweep, tmp_path):
    file = tmp_path / "start.pth"
    keys = {starting_from(sweep, file, weight=torch.ones(size)).stages[0].key for size in (1, 2)}
    assert len(keys) == 2


def test_starting_weights_that_know_a_novel_class_are_refused(sweep, tmp_path):
    with pytest.raises(DapeError, match=NOVEL[0]):
        starting_from(sweep, tmp_path / "start.pth", model={}, classes=NOVEL[:1]).run()


def test_a_retrained_base_reruns_its_seeds_only_if_it_differs(sweep, trainings, monkeypatch):
    sweep = replace(sweep, seeds=[0])
    (before,), base = sweep.run(), sweep.stages[0].parents[0]
    assert before.base_checkpoint == hash_file(base.folder / base.product)
    assert not list(sweep.out.rglob("*.pth"))
    shutil.rmtree(base.folder)
    assert sweep.run() == [before]
    assert len(trainings) == 3

    shutil.rmtree(base.folder)
    monkeypatch.setattr("dape_d2.engine.trainer.learning_rate", lambda *_: 0.01)
    assert sweep.run()[0].base_checkpoint != before.base_checkpoint
    assert len(trainings) == 5


def test_each_sweep_has_its_own_table(sweep):
    assert replace(sweep).table_name == sweep.table_name != replace(sweep, seeds=[0]).table_name


def test_frozen_trunk_sees_each_image_once_in_a_sweep(sweep, monkeypatch):
    images, extract = [], FrozenViT.extract
    monkeypatch.setattr(FrozenViT, "extract", lambda vit, x: images.append(x) or extract(vit, x))
    replace(sweep, preset="lite", shots=[1, 2], overrides=[*BRIEF, *SMALL_VIT]).run()
    assert len(images) == len({image.numpy().tobytes() for image in images}) > 30


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shots": [2, 500]}, "Cannot draw 500 shots"),
        ({"splits": [1, 4]}, "no split4"),
        ({"methods": ["finetune", "magic"]}, "magic"),
        ({"setting": "both"}, "both"),
        ({"sampler": "tfa"}, "VOC and COCO only"),
        ({"shots_from": Path("nowhere")}, "nowhere: no such folder"),
        ({"overrides": ["NO.KEY", "1"]}, "NO.KEY"),
    ],
)
def test_mistakes_fail_before_any_work(sweep, change, cause):
    with pytest.raises(DapeError, match=cause):
        replace(sweep, **change).run()
    assert not sweep.out.exists()


METHODS = [name for name, preset in method_files() if preset == "tiny"]


@pytest.mark.slow
def test_every_method_repeats_exactly_and_shares_a_base_model_where_it_can(sweep, tmp_path):
    sweep = replace(sweep, methods=METHODS, seeds=[0], overrides=[*BRIEF, "ADAPT.MAX_ITER", "2"])
    again = replace(sweep, out=tmp_path / "b")
    assert [result.conditions.method for result in sweep.run()] == METHODS
    assert again.run() == sweep.run()
    assert models(again) == models(sweep)
    bases = {run.conditions.method: run.base.key for run in sweep.runs}
    assert (bases["lora"], bases["coco-rcnn"]) == (bases["finetune"], bases["sparse-rcnn"])
    assert len({bases[name] for name in ("lora", "coco-rcnn", "meta-dape", "tfa")}) == 4

    image = read_image(sweep.benchmark.test.records[0])[..., ::-1]
    for stage in sweep.stages:
        cfg = fewshot.load_model_config(stage.parents[1].folder / "model")
        assert set(cfg.MODEL.CLASS_NAMES) == set(sweep.benchmark.train.classes)
        assert DefaultPredictor(cfg)(image)["instances"].image_size == (128, 128)


@pytest.mark.parametrize(
    ("key", "value", "same"),
    [
        ("COCO_RCNN.ASSIGNMENT_SEED", "1", [True, True, False]),
        ("COCO_RCNN.REGULARISER", "contrastive", [True, False, False]),
        ("ADAPT.DEEP_SUPERVISION", "False", [True, False, False]),
        ("SPARSE_RCNN.NUM_HEADS", "2", [False, False, False]),
        ("MODEL.DAPE.SQS", "False", [True, True, True]),
    ],
)
def test_an_ablation_reruns_only_what_depends_on_it(sweep, key, value, same):
    first, second = (
        replace(sweep, methods=["coco-rcnn"], overrides=[*BRIEF, *more]).stages[0]
        for more in ([], [key, value])
    )
    pairs = zip((*first.parents, first), (*second.parents, second))
    assert [a.key == b.key for a, b in pairs] == same


def test_meta_dape_takes_new_classes_from_prototypes_alone(sweep):
    sweep = replace(
        sweep, methods=["meta-dape"], seeds=[0], overrides=[*BRIEF, "ADAPT.MIN_ITER", "0"]
    )
    sweep.run()
    base, adapted = (read_weights(stage.folder / "model") for stage in sweep.stages[0].parents)
    changed = {k for k, v in base.tensors.items() if not torch.equal(v, adapted.tensors[k])}
    assert changed == {"bank.latest", "bank.prototypes"}
    assert adapted.tensors["bank.prototypes"].any(1).tolist() == [True] * 9


def test_given_weights_become_the_base_model_without_a_step(sweep, tmp_path):
    cfg = config(classes=sweep.benchmark.split(1).base)
    torch.save(
        {"model": (weights := random_model(cfg).state_dict())}, file := tmp_path / "base.pth"
    )
    overrides = [*BRIEF, "SOLVER.MAX_ITER", "0"]
    assert "no MODEL.WEIGHTS" in replace(sweep, overrides=overrides).run()[0].error
    base = replace(sweep, overrides=[*overrides, "MODEL.WEIGHTS", str(file)]).stages[0].parents[0]
    for _ in range(2):  # the second time, as if killed just before the stage was marked as done
        base.produce(base.folder)
    torch.testing.assert_close(read_weights(base.folder / "model").tensors, dict(weights))


def test_weights_without_class_names_serve_one_split_only(sweep, tmp_path):
    benchmark = replace(sweep.benchmark, splits=dict.fromkeys([1, 2], sweep.benchmark.split(1)))
    unnamed = starting_from(sweep, tmp_path / "start.pth", weight=torch.ones(1))
    with pytest.raises(DapeError, match="does not name its classes"):
        replace(unnamed, benchmark=benchmark, splits=[1, 2]).run()


def test_an_interrupted_sweep_goes_on_from_its_last_step(sweep, monkeypatch, tmp_path):
    sweep = replace(sweep, overrides=[*BRIEF, "SOLVER.CHECKPOINT_PERIOD", "1"])
    whole, taken, run_step = replace(sweep, out=tmp_path / "b"), [], Trainer.run_step
    expected = whole.run()

    def step(trainer):
        taken.append(trainer.iter)
        if len(taken) == 7:
            raise KeyboardInterrupt
        run_step(trainer)

    monkeypatch.setattr(Trainer, "run_step", step)
    with pytest.raises(KeyboardInterrupt):
        sweep.run()
    assert [stage.done for stage in with_ancestors(sweep.stages)] == [True] * 5 + [False] * 2
    assert replace(sweep).run() == expected
    assert taken == [0, 1, 2, 0, 1, 0, 1, 1]
    assert models(sweep) == models(whole)


@pytest.mark.parametrize("method", ["meta-dape", "class-maps"])
def test_episodes_train_on_fewer_classes_than_they_ask_for(sweep, method):
    names = ("red disc", "blue triangle", NOVEL[0])
    benchmark = replace(sweep.benchmark, splits={1: hold_out(names, names[2:])})
    overrides = [*BRIEF, "ADAPT.MAX_ITER", "2", "ADAPT.MOSAIC_MEGAPIXELS", "0"]
    changes = {"methods": [method], "overrides": overrides}
    (result,) = replace(sweep, benchmark=benchmark, seeds=[0], **changes).run()
    assert tuple(result.per_class) == names
