"""A corpus cut into tasks. The cuts depend on the files alone, and never on the workers."""

import itertools
from collections.abc import Iterator

from llm.data.pipeline import map_in_order
from llm.data.readers import Reading, Span, has_a_record_a_line
from llm.storage import Location

Piece = list[tuple[Location, Span | None]]
LEAST_BYTES, MOST_BYTES = 4 << 20, 32 << 20


def cut_into_pieces(files: dict[Location, int], reading: Reading) -> list[Piece]:
    """Small files share a piece, and a large one of JSON Lines gives several."""
    size = min(max(sum(files.values()) // 16, LEAST_BYTES), MOST_BYTES)
    large = [
        file for file in files if files[file] > 2 * size and has_a_record_a_line(file, reading)
    ]
    blocks = [(file, start) for file in large for start in range(0, files[file], size)]

    def survey(index: int) -> tuple[int, int]:
        """Where a block's last whole line ends, and how many lines end in it."""
        file, start = blocks[index]
        data = file.read_range(start, min(start + size, files[file]))
        return start + data.rfind(b"\n") + 1, data.count(b"\n")

    surveys = map_in_order(survey, len(blocks)) if blocks else iter([])
    pieces: list[Piece] = []
    room = -1
    for file, length in files.items():
        if file in large:
            mine = itertools.islice(surveys, -(-length // size))
            pieces, room = pieces + [[(file, span)] for span in _spans(mine, length)], -1
            continue
        if length > room:
            pieces, room = [*pieces, []], size
        pieces[-1].append((file, None))
        room -= length
    return pieces


def _spans(surveys: Iterator[tuple[int, int]], length: int) -> Iterator[Span]:
    start, line = 0, 1
    for end, lines in surveys:
        if lines:
            yield Span(start, end, line)
            start, line = end, line + lines
    if start < length:
        yield Span(start, length, line)
