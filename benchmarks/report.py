"""Turns benchmark results into a table, and into the README's chart.

python -m benchmarks.report benchmarks/results.json docs/latency.svg
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

SERIES = {
    "ms": "vkdelegate",
    "cuda_graph_ms": "CUDA graph",
    "cuda_eager_ms": "CUDA eager",
    "ncnn_ms": "ncnn Vulkan",
}
HEADER = (
    f"| Workload | Precision | {' | '.join(SERIES.values())} | Rate | Error |\n" + "|---" * 8 + "|"
)

_CHARTED = ("ResNet-18", "ResNet-50", "MobileNetV2", "MiniLM-L6", "ViT-B/16")
_COLOURS = {
    "ms": "#d9480f",
    "cuda_graph_ms": "#5c7cfa",
    "cuda_eager_ms": "#91a7ff",
    "ncnn_ms": "#868e96",
}
_WIDTH, _LEFT, _BAR, _GAP = 720, 110, 15, 14


def table_row(row: dict[str, Any]) -> str:
    times = [f"{row[key]:.3f}" if key in row else "" for key in SERIES]
    if row.get("ncnn_error", 0) is None:
        times[-1] += ", gives NaN"
    work, unit = (row["flops"], "TFLOP/s") if row["flops"] else (row["moved_bytes"], "TB/s")
    rate = f"{work / row['ms'] / 1e9:.3g} {unit}" if work else ""
    cells = [row["name"], row["precision"], *times, rate, f"{row['error']:.0e}"]
    return f"| {' | '.join(cells)} |"


def chart(rows: list[dict[str, Any]]) -> str:
    rows = [row for row in rows if row["name"] in _CHARTED and row["precision"] == "fp16"]
    longest = max(row.get(key, 0) for row in rows for key in _COLOURS)
    title = f"Milliseconds per call at batch 1 in fp16, host to host, on {rows[0]['device']}"
    parts, y = [_element("text", title, x=_LEFT, y=20, font_weight="bold")], 34
    for row in rows:
        parts.append(_element("text", row["name"], x=_LEFT - 8, y=y + 11, text_anchor="end"))
        for key, colour in _COLOURS.items():
            if key in row:
                length = round(row[key] / longest * (_WIDTH - _LEFT - 140))
                parts.append(
                    _element("rect", x=_LEFT, y=y, width=length, height=_BAR - 2, fill=colour)
                )
                parts.append(
                    _element(
                        "text", f"{row[key]:.2f} {SERIES[key]}", x=_LEFT + length + 5, y=y + 11
                    )
                )
                y += _BAR
        y += _GAP
    body = "\n".join(["", _element("rect", width="100%", height="100%", fill="white"), *parts, ""])
    style = {"xmlns": "http://www.w3.org/2000/svg", "font_family": "sans-serif", "font_size": 12}
    return _element("svg", body, width=_WIDTH, height=y, **style) + "\n"


def _element(tag: str, content: str = "", **attributes: object) -> str:
    listed = " ".join(f'{name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f"<{tag} {listed}>{content}</{tag}>"


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1]).read_text())
    print("\n".join([HEADER, *map(table_row, results)]))
    Path(sys.argv[2]).write_text(chart(results))
