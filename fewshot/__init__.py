"""Few-shot detection. `add_fewshot_config` registers the methods' models with Detectron2."""

from typing import TYPE_CHECKING

from dape_d2.utils.lazy import lazy_members

if TYPE_CHECKING:
    from .config import add_fewshot_config, load_model_config
    from .own_data import adapt, load
    from .protocol.dataset_names import register_datasets

__all__ = ["adapt", "add_fewshot_config", "load", "load_model_config", "register_datasets"]
__getattr__ = lazy_members(
    __name__,
    {
        ".config": ["add_fewshot_config", "load_model_config"],
        ".own_data": ["adapt", "load"],
        ".protocol.dataset_names": ["register_datasets"],
    },
)
