from hypothesis import given
from hypothesis import strategies as st

from cuecard.models.sse import EventParser

lines = st.binary(max_size=12).map(lambda line: line.replace(b"\n", b"").replace(b"\r", b""))
noise = st.sampled_from([b"", b": ping", b"event: data", b"id: 7", b"retry: 1", b"database: x"])
cuts = st.lists(st.integers(0, 200))


def parse(stream, cuts=()):
    parser, cuts = EventParser(), sorted(cuts)
    pieces = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    return [data for piece in pieces if piece for data in parser.feed(piece)]


@given(
    st.lists(st.tuples(noise, st.lists(lines, min_size=1, max_size=3))),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.sampled_from([b"", b"\xef\xbb\xbf"]),
    cuts,
)
def test_events_come_back_however_they_are_framed_and_split(events, end, bom, cuts):
    stream = bom + b"".join(
        b"".join(b"data: " + line + end for line in data) + other + end + end
        for other, data in events
    )
    sent = [b"\n".join(data) for _, data in events]
    assert parse(stream, cuts) == [data for data in sent if data]


@given(st.lists(st.sampled_from([b"data:", b" ", b"\n", b"\r", b":", b"x", b"\xff"])), cuts)
def test_splitting_never_changes_what_garbage_means(parts, cuts):
    stream = b"".join(parts)
    assert parse(stream, cuts) == parse(stream) == parse(stream, range(len(stream)))


def test_a_huge_line_in_small_pieces():
    stream = b"data:" + b"x" * 2**24 + b"\n\n"
    assert parse(stream, range(0, len(stream), 256)) == [b"x" * 2**24]
