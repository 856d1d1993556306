import errno
import json
from pathlib import Path

import pytest
import torch
from builders import config
from detectron2.engine import hooks
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from dape_d2 import DapeError
from dape_d2.engine.solver import build_optimizer, learning_rate
from dape_d2.engine.trainer import Trainer


def short_run(folder, *overrides):
    solver = ["SOLVER.MAX_ITER", 6, "SOLVER.WARMUP_ITERS", 2, "SOLVER.CHECKPOINT_PERIOD", 2]
    return config("OUTPUT_DIR", folder, "SOLVER.IMS_PER_BATCH", 4, *solver, *overrides)


def stored(folder):
    return (folder / "model/model.safetensors").read_bytes()


def at_iteration(trainer, iteration, action):
    def before_step(_):
        if trainer.iter == iteration:
            action()

    trainer.register_hooks([hooks.CallbackHook(before_step=before_step)])
    return trainer


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resumed_run_equals_an_uninterrupted_one(shapes, tmp_path, precision):
    whole, parts = (short_run(tmp_path / name, "MODEL.PRECISION", precision) for name in "ab")
    Trainer(whole, shapes).train()
    with pytest.raises(KeyboardInterrupt):
        at_iteration(Trainer(parts, shapes), 3, interrupt).train()
    parts.DATALOADER.NUM_WORKERS = 1
    resumed = Trainer(parts, shapes, resume=True)
    assert resumed.start_iter == 2
    resumed.train()
    assert stored(tmp_path / "a") == stored(tmp_path / "b")


@pytest.mark.parametrize(
    ("damaged", "start"), [("model_0000003.pth", 2), ("model_*.pth", 0), ("last_checkpoint", 4)]
)
def test_a_truncated_checkpoint_costs_only_its_steps(shapes, tmp_path, damaged, start):
    Trainer(short_run(tmp_path / "a"), shapes).train()
    with pytest.raises(KeyboardInterrupt):
        at_iteration(Trainer(short_run(tmp_path / "b"), shapes), 5, interrupt).train()
    for file in (tmp_path / "b").glob(damaged):
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    resumed = Trainer(short_run(tmp_path / "b"), shapes, resume=True)
    assert resumed.start_iter == start
    resumed.train()
    assert stored(tmp_path / "a") == stored(tmp_path / "b")


def test_seed_changes_the_run_and_logs_are_written(shapes, tmp_path):
    for seed in "01":
        Trainer(short_run(tmp_path / seed, "SEED", seed), shapes).train()
    assert stored(tmp_path / "0") != stored(tmp_path / "1")
    logged = json.loads((tmp_path / "0/metrics.json").read_text().splitlines()[-1])
    board = EventAccumulator(str(tmp_path / "0")).Reload()
    assert board.Scalars("total_loss")[-1].value == pytest.approx(logged["total_loss"])


def test_a_finished_run_is_never_overwritten(shapes, tmp_path):
    Trainer(short_run(tmp_path), shapes).train()
    before = stored(tmp_path)
    with pytest.raises(DapeError, match="--resume"):
        Trainer(short_run(tmp_path), shapes)
    Trainer(short_run(tmp_path), shapes, resume=True).train()
    assert stored(tmp_path) == before


@pytest.mark.parametrize("resume", [False, True])
def test_a_model_without_its_checkpoints_is_never_trained_over(shapes, tmp_path, resume):
    Trainer(short_run(tmp_path), shapes).train()
    (tmp_path / "last_checkpoint").unlink()
    with pytest.raises(DapeError, match="no checkpoint to resume"):
        Trainer(short_run(tmp_path), shapes, resume=resume)


def test_accumulation_gives_the_gradient_of_the_whole_batch(shapes, tmp_path):
    gradients = []
    for steps in (1, 4):
        options = ["MODEL.TIMM.FREEZE_NORM", True, "MODEL.DAPE.DENOISING_QUERIES", 0]
        trainer = Trainer(short_run(tmp_path, *options, "SOLVER.ACCUMULATION_STEPS", steps), shapes)
        trainer.model.double()
        with EventStorage() as trainer.storage:
            trainer.run_step()
        gradients.append(torch.cat([p.grad.flatten() for p in trainer.model.parameters()]))
    assert_close(*gradients)
    assert gradients[0].norm().item() == pytest.approx(0.1, rel=1e-4)  # clipped as a whole


def test_divergence_names_iteration_and_images_and_keeps_the_checkpoint(shapes, tmp_path):
    trainer = Trainer(short_run(tmp_path), shapes)
    at_iteration(trainer, 3, lambda: trainer.model.encoder.fusion_norm.bias.data.fill_(torch.nan))
    with pytest.raises(DapeError, match=r"iteration 3, on the images .*\.jpg"):
        trainer.train()
    resumed = Trainer(short_run(tmp_path), shapes, resume=True)
    assert resumed.start_iter == 2
    assert all(parameter.isfinite().all() for parameter in resumed.model.parameters())


def test_a_failed_save_keeps_the_previous_checkpoint(shapes, tmp_path, monkeypatch):
    def full_disk(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    checkpointer = Trainer(short_run(tmp_path), shapes).checkpointer
    checkpointer.save("model_final", iteration=1)
    monkeypatch.setattr(Path, "write_bytes", full_disk)
    with pytest.raises(OSError, match=r"No space.*model_final\.pth"):
        checkpointer.save("model_final", iteration=3)
    assert checkpointer.resume() == 2


def test_resume_keeps_the_moments_but_follows_the_config(shapes, tmp_path):
    Trainer(short_run(tmp_path), shapes).train()
    changes = ["SOLVER.MAX_ITER", 7, "SOLVER.BASE_LR", 1e-5, "SOLVER.LR_FACTORS", [["neck", 0.5]]]
    changes += ["SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR"]
    trainer = Trainer(short_run(tmp_path, *changes), shapes, resume=True)
    trainer.train()
    assert {group["lr"] for group in trainer.optimizer.param_groups} == {1e-5, 5e-6}
    assert {state["step"].item() for state in trainer.optimizer.state.values()} == {7}


def test_amp_flag_switches_mixed_precision_off(shapes, tmp_path):
    cfg = short_run(tmp_path, "MODEL.PRECISION", "bf16", "SOLVER.AMP.ENABLED", False)
    assert Trainer(cfg, shapes).model.precision == "fp32"


def test_schedules():
    paper = config(name="coco/dape_r50_1x.yaml")
    rates = [learning_rate(paper, iteration) for iteration in (0, 500, 1000, 73299, 73300)]
    assert rates == pytest.approx([2e-7, 1.001e-4, 2e-4, 2e-4, 2e-5])
    short = config("SOLVER.MAX_ITER", 40, "SOLVER.WARMUP_ITERS", 1000, "SOLVER.BASE_LR", 1.0)
    assert [learning_rate(short, i) for i in (4, 20)] == pytest.approx([0.9755, 0.5], abs=1e-4)


def test_a_misspelt_freeze_is_refused():
    cfg = config("SOLVER.LR_FACTORS", [["backbon3", 0]])
    with pytest.raises(DapeError, match="backbon3"):
        build_optimizer(cfg, build_model(cfg))


def test_parameter_groups():
    cfg = config("SOLVER.LR_FACTORS", [["neck", 0], ["backbone", 0.1], ["sampling_offsets", 0.5]])
    model = build_model(cfg)
    groups = {
        p: group for group in build_optimizer(cfg, model).param_groups for p in group["params"]
    }
    settings = {
        name: (groups[p]["lr_factor"], groups[p]["weight_decay"])
        for name, p in model.named_parameters()
        if p.requires_grad
    }
    assert settings["backbone.trunk.layer1.0.conv1.weight"] == pytest.approx((0.1, 1e-4))
    assert settings["encoder.layers.0.attention.sampling_offsets.bias"] == (0.5, 0)
    assert settings["decoder.norm.weight"] == (1, 0)
    assert settings["first_stage.class_head.weight"] == (1, 1e-4)
    assert not [name for name in settings if name.startswith("neck")]
