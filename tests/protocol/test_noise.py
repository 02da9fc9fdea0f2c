import numpy as np
import pytest

from commonweight.errors import ProtocolError
from commonweight.protocol import noise

SEED = bytes(range(32))


def test_the_stream_is_rfc_8439s():
    # Appendix A.1, vectors 1 and 5: the zero key, with a nonce of zero and with one whose last byte is 2.
    assert noise.words(bytes(32), 0, 1, 1).tobytes()[:8].hex() == "76b8e0ada0f13d90"
    assert noise.words(bytes(32), 2 << 88, 1, 1).tobytes()[:8].hex() == "c2c64d378cd53637"


def test_any_position_can_be_read_alone():
    assert np.array_equal(noise.words(SEED, 0, 9, 1000)[5:7], noise.words(SEED, 5, 2, 1000))


def test_a_larger_vocabulary_only_adds_words():
    assert np.array_equal(noise.words(SEED, 3, 2, 150_000)[:, :258], noise.words(SEED, 3, 2, 257))


def test_far_positions_do_not_wrap_around():
    assert len({noise.words(SEED, start, 1, 300).tobytes() for start in (0, 2**16, 2**32, 2**64)}) == 4


def test_no_positions_give_no_rows():
    assert noise.words(SEED, 0, 0, 300).shape == (0, 258)


def test_the_extreme_words_give_finite_noise():
    assert noise.gumbel(np.array([0, 2**32 - 1], dtype=np.uint32)) == pytest.approx([-3.13, 22.874], abs=1e-3)


def test_a_short_seed_is_refused():
    with pytest.raises(ProtocolError):
        noise.words(bytes(16), 0, 1, 300)
