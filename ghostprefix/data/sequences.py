"""Cut documents into sequences. Each starts with the tokenizer's BOS, and no answer is parted from its question."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from .documents import Document, Text
from .encoding import Dialogue, Encoder

_MUCH = 0.1  # of the dialogues' tokens
_ENOUGH = 0.95  # of the dialogues, for a suggested length
_LENGTH_STEP = 64


class Cutter:
    def __init__(self, encoder: Encoder, seq_len: int) -> None:
        self.encoder, self.seq_len, self.notes = encoder, seq_len, encoder.notes
        self.start = encoder.start[: seq_len - 1]
        self.layouts: Counter[str] = Counter()
        self._lengths: Counter[int] = Counter()  # of dialogues
        self._cut = 0

    def sequences(self, documents: Iterable[Document]) -> Iterator[list[int]]:
        """Yield the documents as sequences of ids. Texts are joined and cut; each dialogue starts a sequence."""
        pending: list[int] = []
        for document in documents:
            self.layouts[document.columns] += 1
            if isinstance(document, Text):
                for ids in self.encoder.text(document):
                    pending += ids
                    done = 0
                    while True:
                        taken = pending[done : done + self.seq_len]
                        sequence = self._started(taken)
                        if len(sequence) < self.seq_len:
                            break
                        yield sequence[: self.seq_len]
                        done += self.seq_len - (len(sequence) - len(taken))
                    del pending[:done]
            else:
                yield from self.fitted(self.encoder.dialogue(document))
        yield from [self._started(pending)] if pending else ()

    @property
    def suggested_length(self) -> int | None:
        """A sequence length that holds nearly all dialogues whole, or None if little was cut."""
        if self._cut <= _MUCH * sum(length * count for length, count in self._lengths.items()):
            return None
        shorter = 0
        for length, count in sorted(self._lengths.items()):
            shorter += count
            if shorter >= _ENOUGH * self._lengths.total() and length > self.seq_len:
                break
        return math.ceil(length / _LENGTH_STEP) * _LENGTH_STEP

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.start)] == self.start else self.start + ids

    def fitted(self, dialogue: Dialogue) -> Iterator[list[int]]:
        """Yield the sequences of one dialogue."""
        ids = dialogue.ids
        self._lengths[len(ids)] += 1
        if len(ids) <= self.seq_len:
            yield ids
            return
        head, answers = len(self.start), dialogue.answers()
        if answers == [range(head, len(ids))]:  # it has no question to be parted from
            room = self.seq_len - head
            yield from (self.start + ids[start : start + room] for start in range(head, len(ids), room))
            return
        seen, done = set(range(head)), head
        for start, stop in _windows(answers, head, self.seq_len - head):
            yield ids[:head] + [min(t, ~t) if i < done else t for i, t in enumerate(ids[start:stop], start)]
            seen.update(range(start, stop))
            done = stop
        of_answers = sum(index not in seen for answer in answers for index in answer)
        self.notes["dialogues longer than a sequence"] += 1
        self.notes["tokens cut from the ends of answers"] += of_answers
        self.notes["tokens cut from the starts of prompts"] += len(set(range(done)).difference(seen, *answers))
        self._cut += len(ids) - len(seen)


def _windows(answers: list[range], head: int, room: int) -> Iterator[tuple[int, int]]:
    """Yield the spans of a long dialogue, each with whole questions and answers and all that fits of the rest.

    If one pair is too long, the question keeps its end and at least half of the room, and the answer its start.
    """
    index = 0
    while index < len(answers):
        question, answer = answers[index - 1].stop if index else head, answers[index]
        stop = min(answer.stop, answer.start + room - min(answer.start - question, room // 2))
        index += 1
        while index < len(answers) and answers[index].stop - question <= room:
            stop, index = answers[index].stop, index + 1
        yield max(head, stop - room), stop
