"""The table of cases. A case is a function that fills a `Sketch`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vkdelegate.check.sketch import Sketch

Drawing = Callable[[Sketch], None]


@dataclass(frozen=True, eq=False)
class Case:
    draw: Drawing
    half: bool = False
    fast: bool = False
    tiled: bool = False  # whether it runs again with each tile of the target
    finite: bool = True  # whether its inputs are free of infinity and NaN, masks apart
    # Changes to the target, for a path that so small a graph would not take otherwise.
    tuning: Mapping[str, Any] = field(default_factory=dict)
    features: Mapping[str, Any] = field(default_factory=dict)

    @property
    def family(self) -> str:
        return self.draw.__module__.rpartition(".")[2]

    @property
    def name(self) -> str:
        return self.draw.__name__.replace("_", " ") + " in fp16" * self.half

    def sketch(self) -> Sketch:
        sketch = Sketch(self.half, self.fast)
        with np.errstate(all="ignore"):  # infinity and NaN are among the answers
            self.draw(sketch)
        return sketch


CASES: list[Case] = []


def case(**fields: Any) -> Callable[[Drawing], Drawing]:
    """Registers a case with these fields of `Case`. A function may be registered several times."""

    def register(draw: Drawing) -> Drawing:
        CASES.append(Case(draw, **fields))
        return draw

    return register
