"""Which blocks of the KV cache belong to whom. A full block is shared by equal prefixes."""

import hashlib
from array import array
from collections import OrderedDict

from llm.engine.request import Request

BLOCK_TOKENS = 16


class BlockPool:
    def __init__(self, blocks: int) -> None:
        self.total = blocks
        self._users = [0] * blocks
        self._blank = list(reversed(range(blocks)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Unused but remembered, oldest first.
        self._by_digest: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def reuse_prefix(self, request: Request) -> None:
        """Give a new request the blocks that hold its start already, up to its first logits."""
        for digest in _digests(request, request.first_wanted):
            if (block := self._by_digest.get(digest)) is None:
                break
            self._idle.pop(block, None)
            self._users[block] += 1
            request.blocks.append(block)
        request.cached = len(request.blocks) * BLOCK_TOKENS
        request.offered = len(request.blocks)

    def missing(self, request: Request, tokens: int) -> int:
        """The blocks that a request lacks for so many more tokens."""
        return -(-(request.cached + tokens) // BLOCK_TOKENS) - len(request.blocks)

    def advance(self, request: Request, tokens: int) -> None:
        """Make room for so many more tokens, and offer the blocks that they fill to others.

        Even a request of the same step may take those, as a layer writes before it reads.
        """
        for _ in range(self.missing(request, tokens)):
            if self._blank:
                block = self._blank.pop()
            else:
                block, _ = self._idle.popitem(last=False)
                del self._by_digest[self._digest_of.pop(block)]
            self._users[block] = 1
            request.blocks.append(block)
        request.cached += tokens
        known = min(request.cached, len(request.tokens))
        if known // BLOCK_TOKENS > request.offered:
            filled = _digests(request, known)[request.offered :]
            for digest, block in zip(filled, request.blocks[request.offered :], strict=False):
                if self._by_digest.setdefault(digest, block) == block:
                    self._digest_of[block] = digest
            request.offered += len(filled)

    def release(self, request: Request) -> None:
        for block in reversed(request.blocks):  # So that a prefix's end is evicted first.
            self._users[block] -= 1
            if self._users[block] == 0 and block in self._digest_of:
                self._idle[block] = None
            elif self._users[block] == 0:
                self._blank.append(block)
        request.blocks, request.cached = [], 0

    def forget(self) -> None:
        """New weights make every remembered block wrong, and so may a step that failed."""
        self._blank += self._idle
        for table in (self._idle, self._by_digest, self._digest_of):
            table.clear()


def _digests(request: Request, tokens: int) -> list[bytes]:
    digests = request.digests
    for index in range(len(digests), tokens // BLOCK_TOKENS):
        ids = array("i", request.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
        digests.append(hashlib.sha256(b"".join(digests[-1:]) + ids.tobytes()).digest())
    return digests[: tokens // BLOCK_TOKENS]
