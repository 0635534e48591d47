"""Draws a picture with Stable Diffusion 1 or 2. The latents never leave the GPU.

python examples/diffusion.py MODEL_ID_OR_FOLDER "a lighthouse at dusk, oil on canvas"
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm
from transformers import CLIPTextModel, CLIPTokenizer

import vkdelegate


class Step(nn.Module):
    """One step of DDIM with classifier-free guidance."""

    def __init__(self, unet: UNet2DConditionModel, guidance: float) -> None:
        super().__init__()
        self.unet, self.guidance = unet, guidance

    def forward(self, latents: Tensor, context: Tensor, timestep: Tensor, mix: Tensor) -> Tensor:
        plain, prompted = self.unet(latents.expand(2, -1, -1, -1), timestep, context).sample.chunk(
            2
        )
        return mix[0] * latents + mix[1] * (plain + self.guidance * (prompted - plain))


class Decoder(nn.Module):
    """From latents to rows of 8-bit pixels."""

    def __init__(self, vae: AutoencoderKL) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, latents: Tensor) -> Tensor:
        image = self.vae.decode(latents / self.vae.config.scaling_factor).sample[0]
        return (image * 127.5 + 127.5).clamp(0, 255).round().byte().permute(1, 2, 0)


def on_gpu(module: nn.Module, inputs: tuple[Tensor, ...], precision: str) -> vkdelegate.Model:
    print(f"Exporting {type(module).__name__}")
    return vkdelegate.load(vkdelegate.export(module.eval(), inputs, precision=precision))


def schedule(name: str, steps: int) -> list[tuple[Tensor, Tensor]]:
    """Each timestep, with the weights that its step gives to the latents and to the prediction."""
    scheduler = DDIMScheduler.from_pretrained(
        name, subfolder="scheduler", clip_sample=False, thresholding=False
    )
    scheduler.set_timesteps(steps)
    latents, prediction = torch.eye(2)  # a step is linear in both, so these read off its weights
    return [(t, scheduler.step(prediction, t, latents).prev_sample) for t in scheduler.timesteps]


def encode(name: str, prompts: list[str]) -> vkdelegate.DeviceTensor:
    tokenizer = CLIPTokenizer.from_pretrained(name, subfolder="tokenizer")
    tokens = tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt")
    encoder = CLIPTextModel.from_pretrained(name, subfolder="text_encoder", dtype=torch.float32)
    with on_gpu(encoder, (tokens.input_ids,), "fp32") as model:
        return model(model.to_device(tokens.input_ids)).last_hidden_state


def draw(options: argparse.Namespace) -> np.ndarray:
    unet = UNet2DConditionModel.from_pretrained(options.model, subfolder="unet")
    vae = AutoencoderKL.from_pretrained(options.model, subfolder="vae")
    if unet.config.addition_embed_type or unet.config.in_channels != vae.config.latent_channels:
        raise SystemExit("This model needs more than a prompt. Use Stable Diffusion 1 or 2.")
    steps = schedule(options.model, options.steps)
    context = encode(options.model, [options.negative, options.prompt])

    side, generator = unet.config.sample_size, torch.Generator().manual_seed(options.seed)
    noise = torch.randn(1, unet.config.in_channels, side, side, generator=generator)
    example = noise, torch.zeros(context.shape), *steps[0]
    with on_gpu(Step(unet, options.guidance), example, options.precision) as step:
        latents = step.to_device(noise)
        for timestep, mix in tqdm(steps, step.device):
            latents = step(latents, context, timestep, mix)

    precision = "fp32" if vae.config.force_upcast else options.precision
    with on_gpu(Decoder(vae), (noise,), precision) as decoder:
        return decoder(latents).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a Hugging Face model id, or a folder in diffusers' layout")
    parser.add_argument("prompt")
    parser.add_argument("--negative", default="", help="what the picture should not show")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--guidance", type=float, default=7.5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--precision", choices=["fp16", "fp32"], default="fp16")
    parser.add_argument("-o", "--output", type=Path, default=Path("picture.png"))
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if not options.output.parent.is_dir():
        parser.error(f"the folder {options.output.parent} does not exist")
    try:
        Image.fromarray(draw(options)).save(options.output, "PNG")
    except (OSError, vkdelegate.Error) as error:
        raise SystemExit(str(error)) from None
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
