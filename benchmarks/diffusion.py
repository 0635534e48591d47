"""Times the networks of Stable Diffusion in fp16, with seeded weights, beside PyTorch CUDA.

python -m benchmarks.diffusion prepare FOLDER   # exports; needs no GPU, and about 24 GB of memory
python -m benchmarks.diffusion measure FOLDER
"""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import Tensor, nn

import vkdelegate
from benchmarks import peers, results
from benchmarks.networks import Built, Function
from benchmarks.phases import parser_for
from benchmarks.timing import median_milliseconds, relative_error
from benchmarks.workloads import Workload

TOLERANCE = 1e-2
SD_21 = {
    "block_out_channels": (320, 640, 1280, 1280),
    "attention_head_dim": (5, 10, 20, 20),  # despite its name, the number of heads
    "cross_attention_dim": 1024,
    "use_linear_projection": True,
}
SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 1280 + 6 * 256,
}
VAE = {
    "block_out_channels": (128, 256, 512, 512),
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "layers_per_block": 2,
}
_POOL_SIZE = 1 << 25  # the largest layer fits


def _predict(unet: nn.Module, latents: Tensor, step: Tensor, context: Tensor, *more: Tensor) -> Any:
    added = dict(zip(("text_embeds", "time_ids"), more))
    return unet(latents, step, context, added_cond_kwargs=added).sample


def sd_unet(device: str) -> Built:
    inputs = torch.randn(2, 4, 96, 96), torch.tensor([999]), torch.randn(2, 64, 1024)
    return Function(_predict, seeded(UNet2DConditionModel, SD_21, device)), inputs


def sd_decoder(device: str) -> Built:
    vae = seeded(AutoencoderKL, VAE, device)
    return Function(lambda vae, z: vae.decode(z).sample, vae), (torch.randn(1, 4, 64, 64),)


def sdxl_unet(device: str) -> Built:
    inputs = torch.randn(2, 4, 128, 128), torch.tensor([999]), torch.randn(2, 77, 2048)
    added = torch.randn(2, 1280), torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]] * 2)
    return Function(_predict, seeded(UNet2DConditionModel, SDXL, device)), inputs + added


NETWORKS = {"sd-unet": sd_unet, "sd-decoder": sd_decoder, "sdxl-unet": sdxl_unet}


@cache
def _pool(device: str) -> Tensor:
    return torch.randn(_POOL_SIZE, generator=torch.Generator().manual_seed(0)).to(device)


def seeded(kind: Any, config: dict[str, Any], device: str) -> nn.Module:
    """Cuts the weights from one random pool, which is fast and the same on every device."""
    with torch.device("meta"):
        module: nn.Module = kind(**config)
    weights = {}
    for start, (name, weight) in enumerate(module.named_parameters()):
        values = _pool(device)[start : start + weight.numel()].view(weight.shape)
        if weight.dim() > 1:
            weights[name] = values * (3 * weight[0].numel()) ** -0.5
        else:
            weights[name] = values * 0.1 + float(name.endswith("weight"))
    module.load_state_dict(weights, assign=True)
    return module


def _workload(name: str, device: str) -> Workload:
    return Workload(name, partial(NETWORKS[name], device), on_device=True)


def prepare(name: str, folder: Path) -> None:
    torch.set_num_threads(4)
    start = perf_counter()
    module, inputs = _workload(name, "cpu").build()
    path = folder / f"{name}.pte"
    vkdelegate.export(module, inputs, path, precision="fp16", external_weights=True)
    print(f"Exported {name} in {perf_counter() - start:.0f} s", flush=True)


def _unmapped_mib() -> float:
    """The memory of this process that no file backs."""
    _, resident, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - of_files) * mmap.PAGESIZE / 2**20


@contextmanager
def _recording_cost(row: dict[str, Any]) -> Iterator[None]:
    samples, done, start = [_unmapped_mib()], threading.Event(), perf_counter()

    def sample() -> None:
        while not done.wait(0.02):
            samples.append(_unmapped_mib())

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    row["load_s"] = perf_counter() - start
    row["load_host_mib"] = max(*samples, _unmapped_mib()) - samples[0]


def measure(name: str, folder: Path) -> results.Row:
    """The cost of loading includes the first call, which uploads weights and compiles."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.benchmark = False
    workload, path = _workload(name, device), folder / f"{name}.pte"
    module, inputs = workload.build()
    expected = module(*(each.to(device) for each in inputs)).cpu().numpy()
    del module
    row: dict[str, Any] = {"name": name, "file_mib": path.with_suffix(".ptd").stat().st_size >> 20}
    with _recording_cost(row):
        model = vkdelegate.load(path)
        resident = [model.to_device(each) for each in inputs]
        row["error"] = relative_error(model(*resident).numpy(), expected)
    with model:
        if not row["error"] < TOLERANCE:
            raise SystemExit(f"{name} is wrong: its relative error is {row['error']:.2g}")
        row |= {"device": model.device, "ms": median_milliseconds(lambda: model(*resident))}
    if device == "cuda":
        row |= peers.time_cuda("cuda_graph", peers.cuda_call(workload), expected)
    print(row, flush=True)
    return row


def main() -> None:
    options = parser_for(__doc__, NETWORKS).parse_args()
    if options.phase == "measure":
        rows = [measure(name, options.folder) for name in options.only]
        results.save(options.json, "diffusion", rows)
        return
    options.folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(len(options.only), get_context("spawn")) as pool:
        list(pool.map(partial(prepare, folder=options.folder), options.only))


if __name__ == "__main__":
    main()
