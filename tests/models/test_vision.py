import torch
from torch.nn import functional as F

from medvlfm.models.vision import Fusion


def test_fusion_equals_norm_bicubic_resize_and_concatenation():
    torch.manual_seed(0)
    coarse, fine = torch.randn(2, 9, 6), torch.randn(2, 49, 4)
    grid = F.layer_norm(coarse, [6]).transpose(1, 2).unflatten(2, (3, 3))
    resized = F.interpolate(grid, (7, 7), mode="bicubic", align_corners=False).flatten(2).transpose(1, 2)
    expected = torch.cat([resized, F.layer_norm(fine, [4])], -1)
    torch.testing.assert_close(Fusion([(9, 6), (49, 4)])([coarse, fine]), expected)
