"""Training checkpoints that survive an interruption at any moment."""

import io
import logging
from pathlib import Path
from typing import Any

import torch
from fvcore.common.checkpoint import Checkpointer

from ..utils.errors import DapeError
from ..utils.files import atomic_path, write_text
from ..weights import load_weights, read_checkpoint
from ..weights.folder import backbone_hash

logger = logging.getLogger(__name__)


class AtomicCheckpointer(Checkpointer):
    """Detectron2's files and layout, written atomically and read strictly."""

    def save(self, name: str, **extra: Any) -> None:
        content = {key: part.state_dict() for key, part in self.checkpointables.items()} | extra
        content |= {
            "model": self.model.state_dict(),
            "classes": self.model.class_names,
            "trained_on": sorted(self.model.trained_on),
            "training_images": sorted(self.model.training_images),
            "backbone_hash": backbone_hash(self.model),
        }
        folder = Path(self.save_dir)
        torch.save(content, buffer := io.BytesIO())  # its own writer would obscure a full disk
        with atomic_path(folder / f"{name}.pth") as temporary:
            temporary.write_bytes(buffer.getbuffer())
        write_text(folder / "last_checkpoint", f"{name}.pth")

    def resume(self) -> int | None:
        """Restore the latest intact checkpoint, and return how many iterations it has done.

        Without one, return None.
        """
        last, files = Path(self.get_checkpoint_file()), Path(self.save_dir).glob("model_*.pth")
        for path in sorted(files, key=lambda p: (p == last, p.stat().st_mtime_ns), reverse=True):
            try:
                content = read_checkpoint(path)
            except DapeError as error:
                logger.warning("%s Its steps will be repeated.", error)
            else:
                return self._restore(path, content)
        return None

    def _restore(self, path: Path, content: dict[str, Any]) -> int:
        load_weights(self.model, path)
        # The optimiser's rows could not follow a reordering.
        if tuple(content["classes"]) != self.model.class_names:
            raise DapeError(f"{path} was trained on other classes, so it cannot be resumed.")
        for key, part in self.checkpointables.items():
            if content[key]:  # a disabled gradient scaler has no state
                part.load_state_dict(content[key])
        return content["iteration"] + 1
