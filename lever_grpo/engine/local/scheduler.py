"""The scheduler, which decides which sequences run, and gives them pages. It sees no tensor."""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from lever_grpo.engine.local.pages import Keys, PagePool
from lever_grpo.engine.local.sequence import Sequence

_PRIORITY = attrgetter("priority")
_SHARE_TO_ADMIT = 1 / 8  # of the rows. A pass over fewer prompts would hold up the rest for little


class TooLong(Exception):
    """A sequence needs more pages than the whole pool has."""

    def __init__(self, sequence: Sequence) -> None:
        self.sequence = sequence


@dataclass
class Prefill:
    """A sequence's tokens from `start` on, which its pages lack.

    Its `forks` have the same tokens. They share its full pages, and get a copy of the last.
    """

    sequence: Sequence
    start: int
    forks: list[Sequence] = field(default_factory=list)


class Scheduler:
    """Runs up to `max_rows` sequences, by priority. In a full pool the youngest one waits.

    That one gives up its pages and keeps its tokens, and is prefilled again when there is room.
    Methods that take `ahead` pass over the sequences that are sampled ahead, unless it is true.
    """

    def __init__(self, pool: PagePool, max_rows: int) -> None:
        self.pool = pool
        self.max_rows = max_rows
        self.waiting: list[Sequence] = []  # both by priority
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        """Have a sequence wait for its turn."""
        insort(self.waiting, sequence, key=_PRIORITY)

    def remove(self, sequence: Sequence, cache: bool = False) -> None:
        """Free a sequence's place and pages. With `cache`, a later prompt may still find those."""
        if not sequence.pages:
            self.waiting.remove(sequence)
            return
        if cache and not sequence.has_stale_pages:
            self.pool.publish(sequence.keys()[:-1], sequence.pages)
        self.running.remove(sequence)
        self.pool.release(sequence.pages, cache)
        sequence.pages = []
        sequence.has_stale_pages = False

    def evict(self, sequence: Sequence) -> None:
        """Send a running sequence back to wait."""
        self.remove(sequence)
        self.add(sequence)

    def note_new_weights(self) -> None:
        """Keep new prompts from the pages that earlier weights have filled."""
        self.pool.forget()
        for sequence in self.running:
            sequence.has_stale_pages = True

    def admit(self, ahead: bool) -> list[Prefill]:
        """Give places and pages to waiting sequences, and return what to compute, in order."""
        rows = len(_eligible(self.running, ahead))
        waiting = _eligible(self.waiting, ahead)
        places = self.max_rows - rows
        if places < min(len(waiting), max(_SHARE_TO_ADMIT * self.max_rows, 1)):
            return []
        prefills: dict[Keys, Prefill] = {}
        for sequence in waiting[:places]:
            keys = sequence.keys()
            twin = prefills.get(keys)
            if twin:
                shared = twin.sequence.pages[: len(keys) // self.pool.page_size]
            else:  # the last token is always computed, since no page holds its logits
                shared = self.pool.find(keys[:-1])
            needed = self.pool.pages_for(len(keys)) - len(shared)
            # A spare page for each row keeps a newcomer from being evicted at once.
            if not self.pool.has_room(needed + rows, shared):
                if rows:
                    break
                self._evict_youngest(instead_of=sequence)
                return self.admit(ahead)
            sequence.pages = self.pool.take(needed, shared)
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_PRIORITY)
            rows += 1
            if twin:
                twin.forks.append(sequence)
            else:
                prefills[keys] = Prefill(sequence, start=len(shared) * self.pool.page_size)
                self.pool.publish(keys, sequence.pages)
        return list(prefills.values())

    def next_batch(self, max_steps: int, ahead: bool) -> tuple[list[Sequence], int]:
        """Return the sequences to decode and the number of steps, for which they have pages."""
        batch = _eligible(self.running, ahead)[: self.max_rows]
        steps = min([max_steps, *(sequence.limit - len(sequence.tokens) for sequence in batch)])
        for sequence in batch:
            while sequence.pages and not self._extend(sequence, steps):
                self._evict_youngest(instead_of=sequence)
        return [sequence for sequence in batch if sequence.pages], steps

    def _extend(self, sequence: Sequence, steps: int) -> bool:
        """Give a running sequence the pages for more steps, and say whether there were enough."""
        needed = self.pool.pages_for(sequence.length + steps - 1) - len(sequence.pages)
        if needed <= 0:
            return True
        if not self.pool.has_room(needed):
            return False
        sequence.pages += self.pool.take(needed)
        return True

    def _evict_youngest(self, instead_of: Sequence) -> None:
        """Make room for a sequence, which may be the youngest itself."""
        if self.running in ([], [instead_of]):
            raise TooLong(instead_of)
        self.evict(self.running[-1])


def _eligible(sequences: list[Sequence], ahead: bool) -> list[Sequence]:
    return [sequence for sequence in sequences if ahead or not sequence.is_ahead]
