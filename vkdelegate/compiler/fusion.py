"""Merges element-wise steps into each other, and into the sources and sinks of kernels."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable
from math import prod

from vkdelegate.format.target import Target
from vkdelegate.ir.chain import Chain
from vkdelegate.ir.chain_code import ChainCode, View
from vkdelegate.ir.splice import gated, is_dense, splice
from vkdelegate.ir.step import POINTWISE, Step, binds_within_limits
from vkdelegate.ir.tensor import Place, Storage

_MOST_STREAMS = 2
_MOST_NUMBERS = 8


def fuse(steps: list[Step], target: Target) -> list[Step]:
    """The same work in fewer steps, without those whose results nothing reads."""
    # A sink runs once for each element and often stores fewer bytes, so sinks have the first pick.
    return _Fuser(_Fuser(steps, target, False).run(), target, True).run()


class _Fuser:
    """Walks backwards, so that all readers of a result have merged before its writer is asked."""

    def __init__(self, steps: list[Step], target: Target, into_sources: bool) -> None:
        self._into_sources = into_sources
        self._steps, self._features, self._tuning = steps, target.features, target.tuning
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
                self._keep(position, step.copy(), self._reads[position])
        return [self._kept[position] for position in sorted(self._kept)]

    def _keep(self, position: int, step: Step, reads: Iterable[Storage]) -> None:
        self._kept[position] = step
        for storage in reads:
            self._readers[storage].add(position)

    def _merge(self, position: int, step: Step) -> bool:
        if not step.sink or step.outputs or len(step.sink.code.instructions[-1].arguments) > 1:
            return False
        storage = step.sink.stored
        if storage.place is not Place.ACTIVATION or len(self._writers[storage]) > 1:
            return False
        readers, reads = self._readers[storage], self._reads[position]
        if any(self._kept[reader].scope is not step.scope for reader in readers):
            return False
        latest = max(readers)
        if step.sink.code.is_gated or not self._can_wait(position, latest):
            return False
        if not is_dense(step.sink.shape, step.sink.code.target, storage):
            return False
        if step.shader != POINTWISE:
            return len(readers) == 1 and self._absorb(step, storage, latest)
        if self._is_better_absorbed(step.sink, storage, latest):
            return False
        takers = readers if len(readers) == 1 or not reads else self._opening(readers, storage)
        inlined = [self._inline(step.sink, storage, reader) for reader in sorted(takers)]
        return sum(inlined) == len(readers)

    def _opening(self, readers: set[int], storage: Storage) -> set[int]:
        """Those before any kernel, if they read only a few numbers, such as a token's position.
        Working those out again takes less time than waiting a stage for them."""
        if not self._into_sources or storage.count > _MOST_NUMBERS:
            return set()
        return {at for at in readers if not any(self._depths[e] for e in self._kept[at].writes())}

    def _can_wait(self, position: int, until: int) -> bool:
        """Whether all that the step at `position` reads stays unchanged up to that at `until`."""
        for storage in self._reads[position]:
            writers = self._writers[storage]
            for writer in writers[bisect(writers, position) : bisect(writers, until)]:
                if self._steps[position].reads_from(self._steps[writer], storage):
                    return False
        return True

    def _is_better_absorbed(self, producer: Chain, storage: Storage, position: int) -> bool:
        """Whether this narrows a kernel's large result for a reader that takes it in pieces, as a
        gated unit does. That reader cannot be the kernel's epilogue, but the producer can."""
        chains = self._kept[position].chains
        return (
            storage.count > self._tuning.free_scattered_accesses
            and len({view[1:] for chain in chains for view in chain.loads_from(storage)}) > 1
            and any(
                loaded.count == storage.count
                and loaded.dtype.bits > storage.dtype.bits
                and any(self._steps[at].shader != POINTWISE for at in self._writers[loaded])
                for loaded in producer.loaded()
            )
        )

    def _inline(self, producer: Chain, storage: Storage, position: int) -> bool:
        """Makes the step at `position` compute the producer's values instead of loading them."""
        reader = self._kept[position]
        free = self._tuning.free_recomputation
        if any(tensor.storage is storage for tensor in reader.inputs.values()):
            sourced = self._into_sources and reader.with_source and reader.with_source(reader)
            if not sourced or any(tensor.storage is storage for tensor in sourced.inputs.values()):
                return False
            if not _is_streamed(producer):
                return False
            reader, free = sourced, self._tuning.free_product_recomputation
        elif not self._into_sources and reader.source and storage in reader.source.storages:
            return False
        chains = []
        for chain, reads in ((reader.source, reader.source_reads), (reader.sink, 1)):
            if chain and storage in chain.loaded():
                spliced = splice(chain, storage, producer)
                if spliced is None or not self._pays(
                    producer, storage, chain, spliced, reads, free
                ):
                    return False
                chain = spliced
            chains.append(chain)
        source, sink = chains
        if not binds_within_limits(reader, source, sink, self._features):
            return False
        reader.source, reader.sink = source, sink
        self._keep(position, reader, producer.loaded())
        return True

    def _pays(
        self, producer: Chain, storage: Storage, before: Chain, after: Chain, reads: int, free: int
    ) -> bool:
        """Whether inlining is worth it. `free` is how many instructions it may repeat."""
        views = before.loads_from(storage)
        evaluations = prod(before.shape) * reads * len(views)
        if producer.code.checks and not any(
            _visits_all(before.code, view, storage) for view in views
        ):
            return False  # a bad index must be reported even where its element is not used
        small = evaluations <= self._tuning.free_scattered_accesses
        if after.code.width < before.code.width and not small:
            return False
        if not small and Place.HOST in [loaded.place for loaded in producer.loaded()]:
            # Every read crosses the bus, so it must happen once, and in order.
            return evaluations == storage.count and all(
                is_dense(after.shape, view, loaded) and view.strides[-1] == 1
                for view, loaded in zip(after.code.loads, after.loaded())
                if loaded.place is Place.HOST
            )
        repeated = (evaluations - storage.count) * (len(producer.code.instructions) - 1)
        return repeated <= free

    def _absorb(self, kernel: Step, storage: Storage, position: int) -> bool:
        """Makes the element-wise step at `position` the kernel's epilogue."""
        reader = self._kept[position]
        if reader.shader != POINTWISE or not reader.sink or not kernel.sink:
            return False
        epilogue = reader.sink
        views = epilogue.loads_from(storage)
        if len(views) > 1:
            sink = gated(kernel.sink, epilogue)
        elif is_dense(epilogue.shape, view := views.pop(), storage) and not self._has_later_host(
            epilogue, storage
        ):
            sink = splice(kernel.sink, storage, epilogue.ordered_like(view))
        else:
            return False
        if sink is None or not binds_within_limits(kernel, kernel.source, sink, self._features):
            return False
        slow = sink.code.width < kernel.sink.code.width or (
            _stores_in_order(epilogue.code) and not _stores_in_order(sink.code)
        )
        if slow and not sink.code.is_gated and storage.count > self._tuning.free_scattered_accesses:
            return False
        host = kernel.copy()
        host.sink = sink
        self._keep(position, host, kernel.reads())
        return True

    def _has_later_host(self, epilogue: Chain, storage: Storage) -> bool:
        """Whether a later kernel could take the epilogue, which lets this one overlap with it."""
        return any(
            self._depths[other] > self._depths[storage]
            and other.count == storage.count
            and len(self._readers[other]) == 1
            and self._writers[other][-1] not in self._kept
            for other in epilogue.loaded()
        )


def _is_streamed(chain: Chain) -> bool:
    """Whether a product could run it without waiting much longer for its operand."""
    code = chain.ordered_like(chain.code.target).code
    whole = [view for view in code.loads if all(view.strides)]
    return len(whole) <= _MOST_STREAMS and all(view.strides[-1:] <= (1,) for view in code.loads)


def _visits_all(code: ChainCode, view: View, storage: Storage) -> bool:
    moving = tuple([size if stride else 1 for size, stride in zip(code.shape, view.strides)])
    return is_dense(moving, view, storage)


def _stores_in_order(code: ChainCode) -> bool:
    return code.target.strides[-1:] == (1,)
