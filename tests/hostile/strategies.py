"""Inputs that are nearly right, which get further into a parser than noise does."""

from hypothesis import settings
from hypothesis import strategies as st

few = settings(max_examples=60)
words = st.text(max_size=8) | st.sampled_from(["", "\0", "~", "~nobody", "a/b", "x.py:f", "off", "9" * 400, "\udc80"])
numbers = st.sampled_from([-1, 0, 1, 2, 2**32, 2**63, 10**400]) | st.floats()
scalars = st.none() | st.booleans() | numbers | words


def values(keys=words):
    return st.recursive(scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=3), max_leaves=4)


@st.composite
def spliced(draw, original, inserts):
    """`original` with one or two stretches of it, perhaps empty, replaced."""
    for _ in range(draw(st.integers(1, 2))):
        start = draw(st.integers(0, len(original)))
        original = original[:start] + draw(inserts) + original[start + draw(st.sampled_from([0, 1, 4, 10**6])) :]
    return original
