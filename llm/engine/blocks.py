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
        """Give a new request the blocks that hold its start already, leaving it a token to run."""
        for digest in _digests(request, request.pending - 1):
            if (block := self._by_digest.get(digest)) is None:
                break
            self._idle.pop(block, None)
            self._users[block] += 1
            request.blocks.append(block)
        request.cached = len(request.blocks) * BLOCK_TOKENS

    def missing(self, request: Request, tokens: int) -> int:
        """The blocks that a request lacks for so many more tokens."""
        return -(-(request.cached + tokens) // BLOCK_TOKENS) - len(request.blocks)

    def grow(self, request: Request, tokens: int) -> None:
        for _ in range(self.missing(request, tokens)):
            if self._blank:
                block = self._blank.pop()
            else:
                block, _ = self._idle.popitem(last=False)
                del self._by_digest[self._digest_of.pop(block)]
            self._users[block] = 1
            request.blocks.append(block)

    def advance(self, request: Request, tokens: int) -> None:
        """So many more tokens are now in the cache. Remember the blocks that they filled."""
        first = request.cached // BLOCK_TOKENS
        request.cached += tokens
        if request.cached // BLOCK_TOKENS > first:
            filled = _digests(request, request.cached)[first:]
            for digest, block in zip(filled, request.blocks[first:], strict=False):
                if self._by_digest.setdefault(digest, block) == block:
                    self._digest_of[block] = digest

    def release(self, request: Request) -> None:
        for block in reversed(request.blocks):  # So that a prefix's end is evicted first.
            self._users[block] -= 1
            if self._users[block] == 0 and block in self._digest_of:
                self._idle[block] = None
            elif self._users[block] == 0:
                self._blank.append(block)
        request.blocks, request.cached = [], 0

    def forget(self) -> None:
        """New weights make every remembered block wrong."""
        self._blank += self._idle
        for table in (self._idle, self._by_digest, self._digest_of):
            table.clear()


def _digests(request: Request, tokens: int) -> list[bytes]:
    digests = request.digests
    for index in range(len(digests), tokens // BLOCK_TOKENS):
        ids = array("i", request.tokens[index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS])
        digests.append(hashlib.sha256(b"".join(digests[-1:]) + ids.tobytes()).digest())
    return digests[: tokens // BLOCK_TOKENS]
