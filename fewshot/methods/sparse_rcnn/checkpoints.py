"""Key mapping for the checkpoints of PeizeSun/SparseR-CNN."""

from torch import Tensor

from dape_d2.weights.keys import RESNET_FPN, coco_classes, rename

RENAMES = [
    *RESNET_FPN,
    (r"^init_proposal_features\.", "proposal_features."),
    (r"^init_proposal_boxes\.weight$", "proposal_boxes"),
    (r"^head\.head_series\.", "heads."),
    (r"\.inst_interact\.dynamic_layer\.", ".interaction.filters."),
    (r"\.inst_interact\.out_layer\.", ".interaction.output."),
    (r"\.inst_interact\.norm1\.", ".interaction.first_norm."),
    (r"\.inst_interact\.norm2\.", ".interaction.second_norm."),
    (r"\.inst_interact\.norm3\.", ".interaction.output_norm."),
    (r"\.norm1\.", ".self_attention.norm."),
    (r"\.norm2\.", ".interaction_norm."),
    (r"\.norm3\.", ".ffn_norm."),
    (r"\.linear1\.", ".ffn.layers.0."),
    (r"\.linear2\.", ".ffn.layers.1."),
    (r"\.cls_module\.", ".class_tower."),
    (r"\.reg_module\.", ".box_tower."),
    (r"\.class_logits\.", ".class_head."),
    (r"\.bboxes_delta\.", ".box_head."),
]
CLASS_BIAS = "head.head_series.0.class_logits.bias"


def recognises(tensors: dict[str, Tensor]) -> bool:
    return CLASS_BIAS in tensors


def convert(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return rename(tensors, RENAMES, unused=r"^criterion\.")


def class_names(tensors: dict[str, Tensor]) -> list[str]:
    return coco_classes(len(tensors[CLASS_BIAS]))
