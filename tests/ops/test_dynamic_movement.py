"""Operators that move data, through a real export and at sizes other than the example's."""

import torch
import torch.nn.functional as F
from harness import assert_matches, rand
from torch.export import Dim

import vkdelegate


class Images(torch.nn.Module):
    def forward(self, x):
        return (
            F.max_pool2d(x, 3, 2, 1),
            F.adaptive_avg_pool2d(x, 3),
            F.interpolate(x, scale_factor=1.5),
            F.interpolate(x[..., :5], x.shape[2:], mode="bilinear"),
            F.pad(x, (1, 2, 2, 1), "reflect"),
            F.pad(x, (1, 2, 2, 1), "circular"),
            F.pixel_shuffle(x, 2),
            F.unfold(x, 3),
            x.roll(3, 2).tril(),
            x.index_add(3, torch.arange(x.shape[3]) // 2, x),
        )


def test_one_export_serves_every_size(recwarn):
    sizes = {2: Dim("height", min=8, max=64), 3: Dim("width", min=8, max=64)}
    program = vkdelegate.export(Images(), rand(1, 4, 12, 16), dynamic_shapes=[sizes])
    assert not [each for each in recwarn if "stays on the CPU" in str(each.message)]
    model = vkdelegate.load(program)
    for size in ((9, 11), (12, 16)):
        x = rand(1, 4, *size)
        for actual, expected in zip(model(x), Images()(x), strict=True):
            assert_matches(actual, expected)
