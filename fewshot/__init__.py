"""Few-shot detection. Importing the package registers its architectures with Detectron2."""

from .config import add_fewshot_config, load_model_config
from .methods import coco_rcnn, meta_dape, sparse_rcnn, tfa  # noqa: F401
from .own_data import adapt, load
from .protocol.dataset_names import register_datasets

__all__ = ["adapt", "add_fewshot_config", "load", "load_model_config", "register_datasets"]
