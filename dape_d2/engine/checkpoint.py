"""Training checkpoints that survive an interruption at any moment."""

from pathlib import Path
from typing import Any

import torch
from fvcore.common.checkpoint import Checkpointer

from ..errors import DapeError
from ..files import atomic_path, write_text
from ..weights import load_weights, read_checkpoint
from ..weights.folder import backbone_hash, trained_on


class AtomicCheckpointer(Checkpointer):
    """Detectron2's files and layout, written atomically and read strictly."""

    def save(self, name: str, **extra: Any) -> None:
        content = {key: part.state_dict() for key, part in self.checkpointables.items()} | extra
        content |= {
            "model": self.model.state_dict(),
            "classes": self.model.class_names,
            "trained_on": trained_on(self.model),
            "backbone_hash": backbone_hash(self.model),
        }
        folder = Path(self.save_dir)
        with atomic_path(folder / f"{name}.pth") as temporary:
            torch.save(content, temporary)
        write_text(folder / "last_checkpoint", f"{name}.pth")

    def resume(self) -> int:
        """Restore the last checkpoint, and return the number of iterations that it has done."""
        path = Path(self.get_checkpoint_file())
        load_weights(self.model, path)
        content = read_checkpoint(path)
        # The optimiser's rows could not follow a reordering.
        if tuple(content["classes"]) != self.model.class_names:
            raise DapeError(f"{path} was trained on other classes, so it cannot be resumed.")
        for key, part in self.checkpointables.items():
            if content[key]:  # a disabled gradient scaler has no state
                part.load_state_dict(content[key])
        return content["iteration"] + 1
