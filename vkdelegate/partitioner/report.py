"""What went to the GPU, what did not, and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field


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
        return "\n".join([*lines, self.describe_refusals()])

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
