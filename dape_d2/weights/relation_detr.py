"""Key mapping for the ResNet checkpoints of xiuqhou/Relation-DETR."""

from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from torch import Tensor

from .keys import rename

RENAMES = [
    (r"^backbone\.", "backbone.trunk."),
    (r"^neck\.convs\.([012])\.", r"neck.lateral.\1."),
    (r"^neck\.convs\.3\.", "neck.extra.0."),
    (r"^denoising_generator\.label_encoder\.", "denoiser.label_embedding."),
    (r"^transformer\.", ""),
    (r"^level_embeds$", "encoder.level_embedding.weight"),
    (r"^tgt_embed\.", "query_sampler.embedding."),
    (r"^enc_output\.", "first_stage.projection."),
    (r"^enc_output_norm\.", "first_stage.norm."),
    (r"^encoder_class_head\.", "first_stage.class_head."),
    (r"^encoder_bbox_head\.", "first_stage.box_head."),
    (r"memory_fusion\.0\.", "fusion.layers.0."),
    (r"memory_fusion\.2\.", "fusion.layers.1."),
    (r"memory_fusion\.3\.", "fusion_norm."),
    (r"^(encoder\.layers\.\d+)\.self_attn\.", r"\1.attention."),
    (r"^(encoder\.layers\.\d+)\.norm2\.", r"\1.ffn_norm."),
    (r"^(decoder\.layers\.\d+)\.(cross_attn|norm1|linear\d|norm3)\.", r"\1.cross.\2."),
    (r"\.cross_attn\.", ".attention."),
    (r"\.norm1\.", ".attention_norm."),
    (r"\.linear1\.", ".ffn.layers.0."),
    (r"\.linear2\.", ".ffn.layers.1."),
    (r"\.norm3\.", ".ffn_norm."),
    (r"\.norm2\.", ".self_attention.norm."),
    (r"^decoder\.class_head\.(\d+)\.", r"decoder.layers.\1.class_head."),
    (r"^decoder\.bbox_head\.(\d+)\.", r"decoder.layers.\1.box_head."),
    (r"\.ref_point_head\.", ".position_mlp."),
    (r"\.query_scale\.", ".position_scale."),
    (r"\.position_relation_embedding\.pos_proj\.0\.", ".position_encoder.projection."),
]
# The hybrid branch is a training aid that DAPE does not have.
UNUSED = r"^transformer\.hybrid_|^_classes_$"


def recognises(tensors: dict[str, Tensor]) -> bool:
    return "transformer.decoder.position_relation_embedding.pos_proj.0.weight" in tensors


def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Weights for `configs/coco/relation_r50.yaml`."""
    conv = "decoder.position_encoder.projection.weight"
    renamed = rename(tensors, RENAMES, UNUSED)
    return {key: tensor.flatten(1) if key == conv else tensor for key, tensor in renamed.items()}


def class_names(tensors: dict[str, Tensor]) -> list[str]:
    """The name of each class row. Rows are indexed by category id, so some are placeholders."""
    if "_classes_" in tensors:  # code points, each name ended by -1
        text = "".join(chr(max(code, 0)) for code in tensors["_classes_"].tolist())
        return text.split("\0")[:-1]
    if len(tensors["transformer.encoder_class_head.bias"]) != 91:
        return []
    coco = {category["id"]: category["name"] for category in COCO_CATEGORIES}
    return [coco.get(row, f"unused {row}") for row in range(91)]
