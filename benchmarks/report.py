"""Writes the figures of results.json into the tables of docs/performance.md, and draws the chart.

python -m benchmarks.report
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

from benchmarks import results
from benchmarks.results import Row

DOCS = Path(__file__).parents[1] / "docs"
SERIES = {
    "ms": "vkdelegate",
    "cuda_eager_ms": "Eager CUDA",
    "cuda_graph_ms": "CUDA graph",
    "cuda_compiled_ms": "Compiled CUDA",
    "ncnn_ms": "ncnn Vulkan",
}
_RATES = {"decode": "Decode", "late_decode": "Decode after 8,192", "prompt": "Prompt of 8,192"}
_COLOURS = {"ms": "#d9480f", "cuda_compiled_ms": "#364fc7", "cuda_graph_ms": "#91a7ff"}
_WIDTH, _LEFT, _BAR, _GAP = 720, 150, 12, 8


def times_of(row: Row) -> dict[str, str]:
    return {name: f"{row[key]:.3f}" for key, name in SERIES.items() if key in row}


def over_cuda(row: Row) -> float:
    """Our time over that of the better CUDA column."""
    return float(row["ms"] / min(row[key] for key in SERIES if "cuda" in key and key in row))


def _table(rows: Iterable[dict[str, str]], columns: Iterable[str]) -> str:
    """Leaves out the columns that no row has."""
    rows = list(rows)
    used = [column for column in columns if any(column in row for row in rows)]
    lines = [used, ["---"] * len(used), *([row.get(each, "") for each in used] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _times(rows: list[Row], with_precision: bool = True) -> str:
    def cells(row: Row) -> dict[str, str]:
        found = {"Workload": row["name"], "Error": f"{row['error']:.0e}"} | times_of(row)
        if with_precision and "precision" in row:
            found["Precision"] = row["precision"]
        if any("cuda" in key for key in row):
            found["Ratio"] = f"{over_cuda(row):.2f}"
        for key, unit in (("flops", "TFLOP/s"), ("moved_bytes", "TB/s")):
            if row.get(key):
                found["Rate"] = f"{row[key] / row['ms'] / 1e9:.3g} {unit}"
        if row.get("ncnn_error", 0) is None:
            found[SERIES["ncnn_ms"]] += ", gives NaN"
        return found

    columns = "Workload", "Precision", *SERIES.values(), "Ratio", "Rate", "Error"
    return _table(map(cells, rows), columns)


def _rates(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        ours, sides = row["vkdelegate"], ("vkdelegate", "llama.cpp", "cuda_graph")
        found = {"Shape": row["name"], "Error": f"{row['error']:.0e}"}
        for key, name in _RATES.items():
            rates = [row[side][key] for side in sides if key in row.get(side, {})]
            found[name] = " / ".join(f"{rate:,.0f}" for rate in rates)
        return found | {"Sampled": f"{ours['sampled']:,.0f}"}

    return _table(map(cells, rows), ("Shape", *_RATES.values(), "Sampled", "Error"))


def _conversations(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        rates = {key.capitalize(): f"{row[key]:,.0f}" for key in ("alone", "together", "sampled")}
        gain = f"{row['together'] / row['alone']:.1f}"
        return {"Shape": row["name"], "Gain": gain, "Error": f"{row['error']:.0e}"} | rates

    return _table(map(cells, rows), ("Shape", "Alone", "Together", "Gain", "Sampled", "Error"))


def _speech(rows: list[Row]) -> str:
    (row,) = rows
    sides = {"vkdelegate": row["vkdelegate"], "CUDA graph": row["cuda_graph"]}
    lines = {
        "front_end_ms": ("Log-mel features, ms", ".2f"),
        "encode_ms": ("Encoder, ms", ".2f"),
        "decode": ("Decoding, tokens a second", ",.0f"),
        "sampled": ("The same, sampled", ",.0f"),
    }
    cells = (
        {row["name"]: what}
        | {name: f"{each[key]:{form}}" for name, each in sides.items() if key in each}
        for key, (what, form) in lines.items()
    )
    return _table(cells, (row["name"], *sides))


def _loading(rows: list[Row]) -> str:
    figures = {key: value for row in rows for key, value in row.items()}
    lines = {
        "ResNet-50 in a new process, from `load` to the first result": "{cold_load_s:.2f} s",
        "The same with cached pipelines, and the driver's own cache off": "{warm_load_s:.2f} s",
        "MiniLM's first call on a new length, with its pipelines compiled": "{new_shape_ms:.0f} ms",
        "The slowest of those calls": "{slowest_new_shape_ms:.0f} ms",
        "Its second call on each of those lengths": "{seen_shape_ms:.2f} ms",
        "Its third": "{steady_shape_ms:.2f} ms",
    }
    cells = ({"What": what, "Time": time.format(**figures)} for what, time in lines.items())
    return _table(cells, ("What", "Time"))


def _native(rows: list[Row]) -> str:
    def cells(row: Row) -> dict[str, str]:
        ours, python = row["native_ms"], row["python_ms"]
        times = {"Native": f"{ours:,.3f}", "Python": f"{python:,.3f}"}
        return {"Milliseconds": row["name"], "Ratio": f"{ours / python:.2f}"} | times

    return _table(map(cells, rows), ("Milliseconds", "Native", "Python", "Ratio"))


_TABLES: dict[str, Callable[[list[Row]], str]] = {
    "language": _rates,
    "conversations": _conversations,
    "speech": _speech,
    "diffusion": _times,
    "spectra": _times,
    "detection": _times,
    "native": _native,
}


def kinds_of_model(figures: dict[str, list[Row]]) -> list[Row]:
    return [row for row in figures["workloads"] if "cuda_compiled_ms" in row]


def page(text: str, figures: dict[str, list[Row]]) -> str:
    """`text` with new contents between each `<!-- NAME -->` and the `<!-- end -->` after it."""
    kinds = kinds_of_model(figures)
    others = [row for row in figures["workloads"] if row not in kinds]
    kernels = [row for row in others if row["flops"] or row["moved_bytes"]]
    ratios = list(map(over_cuda, kinds))
    summary = (
        f"\nThe geometric mean of the ratios is {geometric_mean(ratios):.2f}. "
        f"vkdelegate is the fastest on {sum(ratio < 1 for ratio in ratios)} of the {len(ratios)}.\n"
    )
    parts = {
        "models": _times(kinds, with_precision=False) + summary,
        "others": _times([row for row in others if row not in kernels]),
        "kernels": _times(kernels + figures["mxfp4"]),
        "loading": _loading(figures["workloads"]),
    }
    for section, table in _TABLES.items():
        device = figures[section][0]["device"]
        remark = f"\nTimed on an {device}.\n" * (device != kinds[0]["device"])
        parts[section] = table(figures[section]) + remark
    return re.sub(
        r"(?s)(<!-- (\w+) -->\n).*?(<!-- end -->)", lambda m: m[1] + parts[m[2]] + m[3], text
    )


def chart(rows: list[Row]) -> str:
    longest = max(row[key] for row in rows for key in _COLOURS)
    title = f"Milliseconds per call in fp16, host to host, on {rows[0]['device']}"
    parts, y = [_element("text", title, x=_LEFT, y=20, font_weight="bold")], 34
    for row in rows:
        parts.append(_element("text", row["name"], x=_LEFT - 8, y=y + 10, text_anchor="end"))
        for key, colour in _COLOURS.items():
            length = round(row[key] / longest * (_WIDTH - _LEFT - 140))
            label = f"{row[key]:.2f} {SERIES[key]}"
            parts.append(_element("rect", x=_LEFT, y=y, width=length, height=_BAR - 2, fill=colour))
            parts.append(_element("text", label, x=_LEFT + length + 5, y=y + 9, font_size=10))
            y += _BAR
        y += _GAP
    body = "\n".join(["", _element("rect", width="100%", height="100%", fill="white"), *parts, ""])
    style = {"xmlns": "http://www.w3.org/2000/svg", "font_family": "sans-serif", "font_size": 12}
    return _element("svg", body, width=_WIDTH, height=y, **style) + "\n"


def _element(tag: str, content: str = "", **attributes: object) -> str:
    listed = " ".join(f'{name.replace("_", "-")}="{value}"' for name, value in attributes.items())
    return f"<{tag} {listed}>{content}</{tag}>"


def main() -> None:
    figures, path = results.load(), DOCS / "performance.md"
    path.write_text(page(path.read_text(), figures))
    (DOCS / "latency.svg").write_text(chart(kinds_of_model(figures)))


if __name__ == "__main__":
    main()
