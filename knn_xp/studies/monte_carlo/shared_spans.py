"""The replicates that are measured at the shared points, in a study that renews its points.

Those points serve only the per-point table, so most replicates omit them. Stored studies depend on
every constant here.
"""

from collections.abc import Iterator

_MIN_FIRST_LENGTH = 128
# Each later span ends at a power of two. It holds whole batches of every schedule.
_FIRST_STOP = 512
_MIN_SPAN_LENGTH = 64
_STOP_TO_LENGTH_RATIO = 16


def list_shared_spans(span: range, kept_count: int = 0) -> list[range]:
    """Return the parts of `span` that are measured at the shared points, in order.

    They include the first `kept_count` replicates, whose predictions the study keeps.
    """
    parts = []
    for shared_span in _iterate_all_spans(kept_count):
        if shared_span.start >= span.stop:
            break
        part = range(max(span.start, shared_span.start), min(span.stop, shared_span.stop))
        if part:
            parts.append(part)
    return parts


def list_gaps(span: range, parts: list[range]) -> list[range]:
    """Return the nonempty ranges of `span` before, between and after its ordered `parts`."""
    starts = [span.start, *(part.stop for part in parts)]
    stops = [*(part.start for part in parts), span.stop]
    return [gap for gap in map(range, starts, stops) if gap]


def _iterate_all_spans(kept_count: int) -> Iterator[range]:
    first_length = 1 << (max(_MIN_FIRST_LENGTH, kept_count) - 1).bit_length()
    yield range(first_length)
    stop = max(_FIRST_STOP, 2 * first_length)
    while True:
        yield range(stop - max(_MIN_SPAN_LENGTH, stop // _STOP_TO_LENGTH_RATIO), stop)
        stop *= 2
