import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dape_d2.modeling.detector import FeatureMaps
from dape_d2.modeling.roi_align import RoIAlign
from dape_d2.utils.structures import cxcywh_to_xyxy


@given(strides=st.sampled_from([(4, 8, 16, 32), (8, 16), (16,)]), resolution=st.integers(1, 7))
def test_equals_detectron2s_pooler_in_value_and_gradient(strides, resolution):
    canvas, sizes = (320, 448), [(300, 448), (320, 250)]
    maps = [
        torch.randn(2, 5, canvas[0] // s, canvas[1] // s, dtype=torch.float64, requires_grad=True)
        for s in strides
    ]
    # From a few pixels to far beyond the image.
    boxes = torch.cat([torch.rand(2, 12, 2), 3 * torch.rand(2, 12, 2) ** 2 + 0.01], dim=-1)
    pixels = [
        Boxes(cxcywh_to_xyxy(b) * torch.tensor([w, h] * 2)) for b, (h, w) in zip(boxes, sizes)
    ]
    pooler = ROIPooler(resolution, [1 / s for s in strides], 2, "ROIAlignV2")
    expected = pooler(maps, pixels).flatten(2).mT.unflatten(0, (2, 12))
    actual = RoIAlign(FeatureMaps(maps, sizes, canvas), resolution)(boxes.double())
    ours, theirs = ((x, *torch.autograd.grad(x.sin().sum(), maps)) for x in (actual, expected))
    assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
