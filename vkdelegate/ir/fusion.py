"""Merges element-wise steps into each other, and into the sources and sinks of kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from math import prod

from vkdelegate.ir.chain import CHECK, Chain, View
from vkdelegate.ir.features import Features
from vkdelegate.ir.splice import is_dense, splice
from vkdelegate.ir.step import POINTWISE, Step, binds_within_limits
from vkdelegate.ir.tensor import Place, Storage

_MAX_INSTRUCTIONS = 400
_FREE_RECOMPUTATION = 1 << 22  # instructions that run in about the time that a dispatch costs
_FREE_SCATTERED_ACCESS = 1 << 13  # elements that may be accessed in a slow pattern


def fuse(steps: list[Step], features: Features) -> list[Step]:
    """The same work in fewer steps, without those whose results nothing reads."""
    return _Fuser(steps, features).run()


class _Fuser:
    """Walks backwards, so that all readers of a result have merged before its writer is asked."""

    def __init__(self, steps: list[Step], features: Features) -> None:
        self._steps, self._features = steps, features
        self._kept: dict[int, Step] = {}
        self._readers: dict[Storage, set[int]] = defaultdict(set)
        self._writers: dict[Storage, list[int]] = defaultdict(list)
        self._depths: dict[Storage, int] = defaultdict(int)  # kernels on the longest path to it
        self._reads = [step.reads() for step in steps]
        for position, step in enumerate(steps):
            depth = max(map(self._depths.__getitem__, self._reads[position]), default=0)
            for storage in step.writes():
                self._writers[storage].append(position)
                self._depths[storage] = depth + (step.shader != POINTWISE)

    def run(self) -> list[Step]:
        for position in reversed(range(len(self._steps))):
            step = self._steps[position]
            needed = any(
                each.place is not Place.ACTIVATION or self._readers[each] for each in step.writes()
            )
            if needed and not self._merge(position, step):
                self._keep(position, replace(step), self._reads[position])
        return [self._kept[position] for position in sorted(self._kept)]

    def _keep(self, position: int, step: Step, reads: Iterable[Storage]) -> None:
        self._kept[position] = step
        for storage in reads:
            self._readers[storage].add(position)

    def _merge(self, position: int, step: Step) -> bool:
        if not step.sink or step.outputs or len(step.sink.code[-1].arguments) > 1:
            return False
        storage = step.sink.target.storage
        assert storage is not None
        if storage.place is not Place.ACTIVATION or len(self._writers[storage]) > 1:
            return False
        readers, reads = self._readers[storage], self._reads[position]
        # The work moves to its reader, so what it reads must stay unchanged until then.
        latest = max(readers)
        if any(position < written <= latest for each in reads for written in self._writers[each]):
            return False
        if not is_dense(step.sink, step.sink.target):
            return False
        if step.shader != POINTWISE:
            return len(readers) == 1 and self._absorb(step, storage, latest)
        if (len(readers) > 1 and reads) or self._is_better_absorbed(step.sink, storage, latest):
            return False
        inlined = [self._inline(step.sink, storage, reader) for reader in sorted(readers)]
        return all(inlined)

    def _is_better_absorbed(self, producer: Chain, storage: Storage, position: int) -> bool:
        """Whether this narrows a kernel's large result for a reader that takes it in pieces, as a
        gated unit does. That reader cannot be the kernel's epilogue, but the producer can."""
        loads = [load for chain in self._kept[position].chains for load in chain.loads()]
        pieces = {view for loaded, view in loads if loaded is storage}
        return (
            len(pieces) > 1
            and storage.count > _FREE_SCATTERED_ACCESS
            and any(
                loaded.count == storage.count
                and loaded.dtype.bits > storage.dtype.bits
                and any(self._steps[at].shader != POINTWISE for at in self._writers[loaded])
                for loaded, _ in producer.loads()
            )
        )

    def _inline(self, producer: Chain, storage: Storage, position: int) -> bool:
        """Makes the step at `position` compute the producer's values instead of loading them."""
        reader = self._kept[position]
        if any(tensor.storage is storage for tensor in reader.inputs.values()):
            return False
        chains = []
        for chain, reads in ((reader.source, reader.source_reads), (reader.sink, 1)):
            if chain and any(loaded is storage for loaded, _ in chain.loads()):
                spliced = splice(chain, storage, producer, _MAX_INSTRUCTIONS)
                if spliced is None or not _worth_inlining(producer, storage, chain, spliced, reads):
                    return False
                chain = spliced
            chains.append(chain)
        if not self._allows(reader, *chains):
            return False
        reader.source, reader.sink = chains
        self._keep(position, reader, dict(producer.loads()))
        return True

    def _absorb(self, kernel: Step, storage: Storage, position: int) -> bool:
        """Makes the element-wise step at `position` the kernel's epilogue."""
        reader = self._kept[position]
        if reader.shader != POINTWISE or not reader.sink or not kernel.sink:
            return False
        epilogue = reader.sink
        views = {view for loaded, view in epilogue.loads() if loaded is storage}
        view = views.pop()
        if views or not is_dense(epilogue, view) or self._has_later_host(epilogue, storage):
            return False
        sink = splice(kernel.sink, storage, epilogue.ordered_like(view), _MAX_INSTRUCTIONS)
        if sink is None or not self._allows(kernel, kernel.source, sink):
            return False
        slow = sink.lanes < kernel.sink.lanes or (
            _stores_in_order(epilogue) and not _stores_in_order(sink)
        )
        if slow and storage.count > _FREE_SCATTERED_ACCESS:
            return False
        self._keep(position, replace(kernel, sink=sink), kernel.reads())
        return True

    def _has_later_host(self, epilogue: Chain, storage: Storage) -> bool:
        """Whether a later kernel could take the epilogue, which lets this one overlap with it."""
        return any(
            self._depths[other] > self._depths[storage]
            and other.count == storage.count
            and len(self._readers[other]) == 1
            and self._writers[other][-1] not in self._kept
            for other, _ in epilogue.loads()
        )

    def _allows(self, step: Step, source: Chain | None, sink: Chain | None) -> bool:
        limit = self._features.max_binding_bytes
        for chain in filter(None, (source, sink)):
            for view in chain.views():
                if view.storage and view.storage.byte_size > limit:
                    start, end = view.window(chain.shape)
                    if end - start > limit:
                        return False
        return binds_within_limits(step, source, sink, self._features)


def _worth_inlining(
    producer: Chain, storage: Storage, before: Chain, after: Chain, reads: int
) -> bool:
    views = {view for loaded, view in before.loads() if loaded is storage}
    evaluations = prod(before.shape) * reads * len(views)
    if any(each.function == CHECK for each in producer.code) and not any(
        _visits_all(before, view) for view in views
    ):
        return False  # a bad index must be reported even where its element is not used
    small = evaluations <= _FREE_SCATTERED_ACCESS
    if after.lanes < before.lanes and not small:
        return False
    from_host = [view for loaded, view in after.loads() if loaded.place is Place.HOST]
    if any(loaded.place is Place.HOST for loaded, _ in producer.loads()) and not small:
        # Every read crosses the bus, so it must happen once, and in order.
        in_order = all(is_dense(after, view) and view.strides[-1] == 1 for view in from_host)
        return in_order and evaluations == storage.count
    return (evaluations - storage.count) * (len(producer.code) - 1) <= _FREE_RECOMPUTATION


def _visits_all(chain: Chain, view: View) -> bool:
    moving = [dim for dim, stride in enumerate(view.strides) if stride]
    shape = tuple(chain.shape[dim] for dim in moving)
    return is_dense(
        Chain(shape, 0, []), view._replace(strides=tuple(view.strides[dim] for dim in moving))
    )


def _stores_in_order(chain: Chain) -> bool:
    return chain.target.strides[-1:] == (1,)
