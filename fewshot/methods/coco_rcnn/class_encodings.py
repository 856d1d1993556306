"""Class encodings: a frozen ImageNet network's mean features of each class's shots."""

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.nn import functional as F

from dape_d2.data.dataset import Dataset, xyxy
from dape_d2.data.mapper import read_image
from dape_d2.modeling.backbones import create_timm_model
from dape_d2.modeling.layers import MLP
from dape_d2.utils.progress import track

from ..supports import support_records

KEYS = ("COCO_RCNN.ENCODER", "COCO_RCNN.ENCODER_FILE")


class ClassEncodings(nn.Module):
    """s_c of section 4.2.

    Attributes:
        means: (K, D), stored so that testing needs neither the network nor the shots.
    """

    means: Tensor

    def __init__(self, num_classes: int, network: str, dim: int) -> None:
        super().__init__()
        with torch.device("meta"):
            channels = create_timm_model(network, False, "", KEYS).head_hidden_size
        self.register_buffer("means", torch.zeros(num_classes, channels))
        self.mlp = MLP(channels, dim, dim)
        # Adaptation starts from the base model's proposals.
        nn.init.zeros_(self.mlp.get_parameter("layers.1.weight"))

    def forward(self) -> Tensor:
        """(K, dim)."""
        return self.mlp(F.layer_norm(self.means, self.means.shape[1:]))

    def compute(self, options: CfgNode, dataset: Dataset) -> None:
        network = create_timm_model(
            options.ENCODER, options.ENCODER_PRETRAINED, options.ENCODER_FILE, KEYS, num_classes=0
        )
        network, recipe = network.eval().to(self.means), network.pretrained_cfg
        mean, std = (255 * self.means.new_tensor(recipe[k])[:, None, None] for k in ("mean", "std"))
        sums, counts = torch.zeros_like(self.means), self.means.new_zeros(len(self.means), 1)
        for record in track(support_records(dataset), "Class encodings"):
            image = torch.from_numpy(read_image(record).copy()).permute(2, 0, 1)
            for annotation in record["annotations"]:
                x0, y0, x1, y1 = (max(0, round(value)) for value in xyxy(annotation))
                if (crop := image[None, :, y0:y1, x0:x1].to(self.means)).numel():
                    crop = F.interpolate(
                        crop, recipe["input_size"][1:], mode="bilinear", antialias=True
                    )
                    sums[annotation["category_id"]] += network((crop - mean) / std)[0]
                    counts[annotation["category_id"]] += 1
        self.means.copy_(sums / counts.clamp(min=1))
