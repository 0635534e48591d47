"""Times a large layer of MXFP4 weights, beside a CUDA graph with float16 on both sides."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import torch

import vkdelegate
from benchmarks import peers, results
from benchmarks.timing import median_milliseconds, require_close

_CHECKED_COLUMNS = 256


class _Mxfp4Layer(torch.nn.Module):
    def __init__(self, codes: torch.Tensor, scales: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def forward(self, *x: Any) -> Any:
        return vkdelegate.mxfp4_matmul(x if len(x) == 2 else x[0], (self.codes, self.scales))


def measure(rows: int, both_sides: bool, depth: int, columns: int) -> results.Row:
    name = f"MXFP4 linear, {rows} row{'s' * (rows > 1)}{', both sides MXFP4' * both_sides}"
    torch.manual_seed(0)
    codes = torch.randint(256, (columns, depth // 2), dtype=torch.uint8)
    scales = torch.randint(116, 124, (columns, depth // 32), dtype=torch.uint8)
    x = torch.randn(rows, depth).half()
    inputs = vkdelegate.quantize_mxfp4(x) if both_sides else (x,)
    picked = torch.linspace(0, columns - 1, _CHECKED_COLUMNS).long()
    expected = _Mxfp4Layer(codes[picked], scales[picked])(*inputs)
    program = vkdelegate.export(_Mxfp4Layer(codes, scales), inputs)
    assert program is not None
    with vkdelegate.load(program) as model:
        resident = [model.to_device(each) for each in inputs]
        error = require_close(name, model(*resident).numpy()[:, picked.numpy()], expected, 1e-3)
        row: results.Row = {"name": name, "device": model.device, "error": error}
        row["ms"] = median_milliseconds(lambda: model(*resident))
    if torch.cuda.is_available():
        x, weight = x.cuda(), torch.randn(columns, depth, dtype=torch.float16, device="cuda")
        replay = peers.as_cuda_graph(lambda: x @ weight.T)
        row["cuda_graph_ms"] = median_milliseconds(lambda: (replay(), torch.cuda.synchronize()))
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mxfp4", description=__doc__)
    parser.add_argument("--size", nargs=2, type=int, default=(16384, 53248), metavar=("IN", "OUT"))
    parser.add_argument("--json", type=Path, default=results.PATH)
    options = parser.parse_args()
    rows = [measure(1, False, *options.size), measure(128, True, *options.size)]
    results.save(options.json, "mxfp4", rows)


if __name__ == "__main__":
    main()
