from .folder import load_model_config, read_manifest, save_model, weights_file
from .loading import load_weights, read_checkpoint, read_weights

__all__ = [
    "load_model_config",
    "load_weights",
    "read_checkpoint",
    "read_manifest",
    "read_weights",
    "save_model",
    "weights_file",
]
