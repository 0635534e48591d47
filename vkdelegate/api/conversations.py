"""Shares a loaded language model among the answers that are in progress.

Each has a slot of the cache. When one of them needs a token, the others take a step with it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from vkdelegate.api.model import Model
from vkdelegate.api.sampler import Sampler, Words
from vkdelegate.api.signature import TensorInput
from vkdelegate.api.slots import Slot
from vkdelegate.errors import InputError
from vkdelegate.kernels.sampler import Settings, set_uniform

# An answer goes along with the others until it is this many tokens ahead of its reader. So threads
# that fall out of step still share theirs, and an answer that nobody reads soon costs nothing.
_MOST_AHEAD = 4

Edit = Callable[[NDArray[Any], list[int]], NDArray[Any]]  # new logits, from them and the text

_shared: WeakKeyDictionary[object, Conversations] = WeakKeyDictionary()


@dataclass(eq=False)
class Answer:
    """One call of `generate`."""

    tokens: list[int]  # the prompt, and all that were chosen since
    longest: int
    stops: set[int]
    settings: Settings
    seed: int | None
    begin: Callable[[], None]  # what the model must be told before the prompt
    inputs: object  # stands for what `begin` tells it. Only equal ones share their tokens.
    edit: Edit | None = None  # on the host, before each token is chosen
    # For its reader: tokens, and at last None or what to raise.
    ready: deque[int | InputError | None] = field(default_factory=deque)
    slot: Slot | None = None

    def __post_init__(self) -> None:
        self.is_greedy = not self.settings.temperature and self.settings.repetition_penalty == 1
        self.words: Words = self.settings.words()
        self.cuts = self.settings.cuts
        self._random = np.random.default_rng(self.seed)
        self.roll()

    def roll(self) -> None:
        """Once for each token, however often its step is tried."""
        if not self.is_greedy:
            set_uniform(self.words, self._random.random())


def conversations_of(model: Model) -> Conversations:
    if not isinstance(model, Model) or not {"forward", "logits"} <= set(model.methods):
        raise _not_a_language_model()
    model._loaded.device.check()
    with model._loaded.weights.lock:
        if model._loaded not in _shared:
            _shared[model._loaded] = Conversations(model)
        return _shared[model._loaded]


class Conversations:
    """It lives as long as the loaded file, and so holds no `Model`, which would keep that alive."""

    def __init__(self, model: Model) -> None:
        self._forward, self._logits = (model.method(n)._method for n in ("forward", "logits"))
        match self._forward.signature.inputs:
            case [TensorInput(bounds=(_, (_, context))), TensorInput(shape=(1,))]:
                count, self.context = 1, context
            case [_, _, TensorInput(bounds=((_, count),))] if "context" in model.methods:
                self.context = int(model.method("context")())
            case _:
                raise _not_a_language_model()
        switch = int(model.method("switch")()) if "switch" in model.methods else None
        can_go_back = "position" not in model.methods
        self._slots = [Slot(n, switch, can_go_back) for n in range(count)]  # the latest used last
        # An answer that its reader has dropped gives up its slot by itself.
        self._owners: WeakValueDictionary[Slot, Answer] = WeakValueDictionary()
        self._changes: int | None = None  # the file's, when the slots last held what they say
        self._sampler: Sampler | None = None
        self._columns = _columns(1)  # the last step's, since new arrays would delay the next

    def stream(self, model: Model, answer: Answer) -> Iterator[int]:
        self._end_if_full(answer)
        while True:
            while not answer.ready:
                self._advance(model, answer)
            token = answer.ready.popleft()
            if token is None:
                return
            if isinstance(token, InputError):
                raise token
            yield token

    def latest_logits(self) -> NDArray[Any]:
        """Those from which the latest token was picked, in whichever slot."""
        return self._logits_of(self._slots[-1])

    def _advance(self, model: Model, answer: Answer) -> None:
        weights = model._loaded.weights
        weights.device.check()  # before the lock, which a forked child may find held for good
        with weights.lock:
            if answer.ready:  # from another thread's step
                return
            if self._changes != weights.changes:  # by a failed call, or by one that is not ours
                for slot in self._slots:
                    slot.forget()
            self._changes = None
            if self._can_step(answer):
                if not self._try_step(model, answer):
                    return
            else:
                self._read_prompt(model, answer)
            self._changes = weights.changes

    def _can_step(self, answer: Answer) -> bool:
        """Whether its slot lacks only its last token."""
        slot = answer.slot
        return slot is not None and slot.switch != len(slot.tokens) == len(answer.tokens) - 1 > 0

    def _read_prompt(self, model: Model, answer: Answer) -> None:
        slot = answer.slot or self._seat(answer)
        self._mark_used(slot)
        if slot.inputs != answer.inputs:
            slot.forget()
            slot.inputs = answer.inputs
        try:
            answer.begin()
            for start, end in slot.prepare_for(answer.tokens):
                part = np.array([answer.tokens[start:end]], np.int64)
                arguments = part, np.array([start], np.int64), *self._naming(slot)
                (likeliest,) = self._forward.call(arguments, {}).tolist()
            # With the sampler in it, each length of a prompt's parts would need a second plan.
            self._accept(answer, self._choose(model, answer, slot, likeliest, is_first=True))
        except BaseException:
            self._release(answer)  # the traceback keeps it alive
            raise

    def _try_step(self, model: Model, asker: Answer) -> bool:
        """A step that fails does not say for whom. Then each answer must try by itself."""
        batch = self._batch_with(asker)
        try:
            self._step(model, batch)
        except BaseException as error:
            if len(batch) > 1 and isinstance(error, InputError):
                return False
            self._release(asker)
            raise
        return True

    def _batch_with(self, asker: Answer) -> dict[Slot, Answer]:
        """In the order of their slots. LongRoPE encodes all rows as it does the longest."""
        if len(self._slots) == 1:
            return {self._slots[0]: asker}
        return {
            slot: answer
            for slot, answer in sorted(self._owners.items(), key=lambda each: each[0].number)
            if len(answer.ready) < _MOST_AHEAD
            and self._can_step(answer)
            and slot.is_past_switch(len(answer.tokens)) == slot.is_past_switch(len(asker.tokens))
        }

    def _step(self, model: Model, batch: dict[Slot, Answer]) -> None:
        """The GPU is idle while this runs, so it is one loop before the call and one after."""
        if len(self._columns[0]) != len(batch):
            self._columns = _columns(len(batch))
        latest, starts, numbers = self._columns
        words = []
        edits = draws = has_top_k = has_top_p = False
        for row, (slot, answer) in enumerate(batch.items()):
            latest[row, 0] = answer.tokens[-1]
            starts[row], numbers[row] = len(slot.tokens), slot.number
            words.append(answer.words)
            edits, draws = edits or answer.edit is not None, draws or not answer.is_greedy
            has_top_k, has_top_p = has_top_k or answer.cuts[0], has_top_p or answer.cuts[1]
        arguments = [latest, starts, numbers] if len(self._slots) > 1 else [latest, starts]
        if is_drawn := draws and not edits and (sampler := self._sampler_of(model)).can_step:
            tokens = sampler.step(model._loaded, arguments, words, (has_top_k, has_top_p))
        else:
            tokens = self._forward.call(arguments, {}).tolist()
        for (slot, answer), token in zip(batch.items(), tokens):
            chosen = token if is_drawn else self._choose(model, answer, slot, token, False)
            slot.tokens.append(answer.tokens[-1])
            self._mark_used(slot)
            self._accept(answer, chosen)

    def _naming(self, slot: Slot) -> list[NDArray[np.int64]]:
        """A method's last argument, which a model with one slot does not take."""
        return [np.array([slot.number], np.int64)] if len(self._slots) > 1 else []

    def _choose(
        self, model: Model, answer: Answer, slot: Slot, likeliest: int, is_first: bool
    ) -> int:
        """The token after all that the slot has read, or -1."""
        if answer.edit or not answer.is_greedy:
            logits = self._logits_of(slot)
            logits = answer.edit(logits, answer.tokens) if answer.edit else logits
            return self._sampler_of(model).draw(logits, answer.tokens, slot.number, answer.words)
        # Without a finite best score, `forward` gives -1. In files of release 0.1.0 it gives the
        # first NaN's place: 0 if they have spread, and from the first step if a weight is one.
        is_suspect = likeliest == 0 or is_first
        return -1 if is_suspect and not np.isfinite(self._logits_of(slot).max()) else likeliest

    def _logits_of(self, slot: Slot) -> NDArray[Any]:
        return np.ravel(self._logits.call(self._naming(slot), {}))

    def _sampler_of(self, model: Model) -> Sampler:
        if self._sampler is None:
            vocabulary = len(self._logits_of(self._slots[0]))
            self._sampler = Sampler(model._loaded, vocabulary, len(self._slots))
        return self._sampler

    def _accept(self, answer: Answer, token: int) -> None:
        assert answer.slot is not None
        if token < 0:
            answer.slot.forget()  # a NaN may have reached the tokens before its own
            problem = (
                "The model's logits are not finite. If it overflows float16, export it with "
                "precision='fp32'."
            )
            self._end(answer, problem)
        elif token in answer.stops:
            self._end(answer)
        else:
            answer.tokens.append(token)
            answer.roll()
            answer.ready.append(token)
            self._end_if_full(answer)

    def _end_if_full(self, answer: Answer) -> None:
        if len(answer.tokens) >= answer.longest:
            self._end(answer)
        elif len(answer.tokens) > self.context:
            problem = (
                f"The prompt and the answer so far have {len(answer.tokens)} tokens, which do not "
                f"fit in the context of {self.context}. Ask for fewer, or export with a larger "
                "`context`."
            )
            self._end(answer, problem)

    def _end(self, answer: Answer, problem: str = "") -> None:
        self._release(answer)
        answer.ready.append(InputError(problem) if problem else None)

    def _release(self, answer: Answer) -> None:
        if slot := answer.slot:
            answer.slot = None
            del self._owners[slot]

    def _seat(self, answer: Answer) -> Slot:
        """The free slot that saves more reading than it loses, or else the one idle for longest."""

        def gain(slot: Slot) -> int:
            return max(2 * slot.reusable(answer.tokens) - len(slot.tokens), 0)

        free = [slot for slot in self._slots if slot not in self._owners]
        slot = max(free, key=gain) if free else self._slots[0]
        if owner := self._owners.get(slot):
            problem = (
                "A later call of generate has taken over this answer's cache. The model holds "
                f"{len(self._slots)} at a time: export it with more `conversations`."
            )
            self._end(owner, problem)
        answer.slot, self._owners[slot] = slot, answer
        return slot

    def _mark_used(self, slot: Slot) -> None:
        self._slots.remove(slot)
        self._slots.append(slot)


def _columns(rows: int) -> list[NDArray[np.int64]]:
    """Room for a step's tokens, starts and slots."""
    return [np.empty(shape, np.int64) for shape in ((rows, 1), rows, rows)]


def _not_a_language_model() -> InputError:
    return InputError(
        "generate takes a loaded model that vkdelegate.export_causal_lm made, or export_seq2seq_lm."
    )
