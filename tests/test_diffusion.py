"""diffusers' own networks, small and seeded. Each is exported once, and run at every level."""

from functools import cache

import pytest
import torch
from diffusers import AutoencoderKL, FluxTransformer2DModel, UNet2DConditionModel
from exporting import Wrap, export
from harness import assert_matches

pytestmark = pytest.mark.whole_model

SHARED = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}


def unet():
    model = UNet2DConditionModel(
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=12,
        use_linear_projection=True,
        **SHARED,
    )
    return model, (torch.randn(2, 4, 8, 8), torch.tensor(999), torch.randn(2, 5, 12))


def vae_decoder():
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **SHARED,
    )
    return Wrap(lambda self, z: self.vae.decode(z), vae=vae), (torch.randn(1, 4, 6, 6),)


def flux():
    """Its rotary angles are float64."""
    widths = {"attention_head_dim": 16, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        axes_dims_rope=(4, 6, 6),
        **widths,
    )
    inputs = torch.randn(1, 16, 4), torch.randn(1, 5, 16), torch.randn(1, 16), torch.tensor([0.5])
    return model, (*inputs, torch.randint(10**6, (16, 3)).float(), torch.zeros(5, 3))


@cache
def exported_once(make):
    model, inputs = make()
    with torch.no_grad():
        return export(model.eval(), *inputs), inputs, model(*inputs).sample


@pytest.mark.parametrize("features", ["all", "baseline"])
@pytest.mark.parametrize("make", [unet, vae_decoder, flux])
def test_network_is_one_delegate_and_matches_eager(make, features, monkeypatch):
    monkeypatch.setenv("VKDELEGATE_FEATURES", features)
    exported, inputs, expected = exported_once(make)
    assert (len(exported.graphs), exported.on_cpu) == (1, [])
    with exported.load() as loaded:
        assert_matches(loaded(*inputs).sample, expected, 1e-4)
