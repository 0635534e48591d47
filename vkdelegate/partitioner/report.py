"""What went to the GPU, what did not, and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field

_MOST_LAYERS = 8


@dataclass(frozen=True)
class Refusal:
    """One call that stays on the CPU."""

    node: str
    op: str
    reason: str
    layer: str
    source: str


@dataclass
class PartitionReport:
    """Totals over every method that a partitioner has seen. `print` it for a summary."""

    delegates: int = 0
    delegated: Counter[str] = field(default_factory=Counter)  # calls, by operator
    refused: list[Refusal] = field(default_factory=list)
    emulated: int = 0  # calls on float64 that the GPU computes in full
    rounded: dict[str, str] = field(default_factory=dict)  # operators that it does not, and where
    # What keeps float32 under "fp16" for reasons of this model's own:
    overflows: dict[str, float] = field(default_factory=dict)  # layers, with the magnitude seen
    kept_modules: set[str] = field(default_factory=set)  # entries of `_keep_in_fp32_modules`
    untried: list[str] = field(default_factory=list)  # why overflows may have been missed

    def add_float64(self, op: str, source: str, is_rounded: bool) -> None:
        if is_rounded:
            self.rounded.setdefault(op, source)
        else:
            self.emulated += 1

    def by_reason(self) -> dict[str, list[Refusal]]:
        """The calls that stay on the CPU, with the most common reason first."""
        groups = defaultdict(list)
        for refusal in self.refused:
            groups[refusal.reason].append(refusal)
        return dict(sorted(groups.items(), key=lambda group: -len(group[1])))

    def __str__(self) -> str:
        lines = [
            f"GPU: {_count(self.delegated.total(), 'call')} in {_count(self.delegates, 'delegate')}"
        ]
        lines += [f"  {count:>5}  {op}" for op, count in self.delegated.most_common()]
        if self.emulated:
            lines.append(f"float64, computed in full by software: {_count(self.emulated, 'call')}")
        lines += filter(
            None, [self.describe_rounding(), self.describe_refusals(), self.describe_float32()]
        )
        lines += [f"Not all was tried for overflow: {reason}" for reason in self.untried]
        return "\n".join(lines)

    def describe_rounding(self) -> str:
        """Empty unless some float64 is computed in float32."""
        if not self.rounded:
            return ""
        lines = ["float64 is computed in float32 by these, unless you export with float64='cpu':"]
        lines += [
            f"  {op}" + (f" at {place}" if place else "") for op, place in self.rounded.items()
        ]
        return "\n".join(lines)

    def describe_float32(self) -> str:
        """Empty unless the model, or its example inputs, have kept something in float32."""
        lines = []
        if self.kept_modules:
            names = ", ".join(sorted(self.kept_modules))
            lines.append(f"Kept in float32, as the model's _keep_in_fp32_modules asks: {names}")
        if self.overflows:
            lines.append(
                f"Kept in float32, since values on the example inputs overflow float16 or come "
                f"near it: {_count(len(self.overflows), 'layer')}"
            )
            listed = list(self.overflows.items())[:_MOST_LAYERS]
            lines += [f"  {peak:>8.2g}  {layer}" for layer, peak in listed]
            if rest := len(self.overflows) - len(listed):
                lines.append(f"  and {rest} more")
        return "\n".join(lines)

    def describe_refusals(self) -> str:
        lines = [f"CPU: {_count(len(self.refused), 'call')}"]
        for reason, refusals in self.by_reason().items():
            lines.append(f"  because {reason}")
            for op, count in Counter(refusal.op for refusal in refusals).most_common():
                first = next(refusal for refusal in refusals if refusal.op == op)
                place = ", ".join(filter(None, (first.layer, first.source))) or first.node
                lines.append(f"  {count:>5}  {op} ({'first ' if count > 1 else ''}at {place})")
        return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
