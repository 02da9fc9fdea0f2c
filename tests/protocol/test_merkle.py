import hashlib

import pytest

from commonweight.protocol import limits, merkle

# The reference vectors of RFC 6962, from Certificate Transparency's test suite.
LEAVES = ["", "00", "10", "2021", "3031", "40414243", "5051525354555657", "606162636465666768696a6b6c6d6e6f"]
ROOTS = [
    "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    "6e340b9cffb37a989ca544e6bb780a2c78901d3fb33738768511a30617afa01d",
    "fac54203e7cc696cf0dfcb42c92a1d9dbaf70ad9e621f4bd8d98662f00e3c125",
    "aeb6bcfe274b70a14fb067a5e5578264db0fa9b51af5e0ba159158f329e06e77",
    "d37ee418976dd95753c1c73862b9398fa2a2cf9b4ff0fdfe8b30cd95209614b7",
    "4e3bbb1f7b478dcfe71fb631631519a3bca12c9aefca1612bfce4c13a86264d4",
    "76e67dadbcdf1e10e1b74ddc608abd2f98dfb16fbce75277b5232a127f2087ef",
    "ddb89be403809e325750d3d263cd78929c2942b7942a34b77e122c9594a74c8c",
    "5dc9da79a70659a9ad559cb701ded9a2ab9d823aad2f4960cfe370eff4604328",
]
LEAF_1 = "96a296d224f285c67bee93c30f8a309157f0daa35dc5b87e410b78630a09cfc7"
LEAF_4 = "bc1a0643b12e4d2d7c77918f44e0f4f79a838b6cf9ec5b5c283e1f4d88599e6b"
LEAVES_2_3 = "5f083f0a1a33ca076a95279832580db3e0ef4584bdff1f54c8a360f50de3031e"
LEAVES_4_5 = "0ebc5d3437fbe2db158b9f126a1d118e308181031d0a949f8dededebc558ef6a"
LEAVES_6_7 = "ca854ea128ed050b41b35ffc1b87b8eb2bde461e9e3b5596ece6b9d5975a0ae0"
LEAVES_4_7 = "6b47aaf29ee3c2af9af889bc1fb9254dabd31177f16232dd6aab035ca39bf6e4"


class Log:
    def __init__(self, items):
        self.leaves = [merkle.leaf_hash(item) for item in items]
        self._stored = []
        for position, leaf in enumerate(self.leaves):
            self._stored.append(merkle.completed_by(leaf, position, self.subtree))
        self.roots = [merkle.root(size, self.subtree) for size in range(len(items) + 1)]

    def subtree(self, level, index):
        return self._stored[((index + 1) << level) - 1][level]


REFERENCE = Log([bytes.fromhex(leaf) for leaf in LEAVES])
LONGER = Log([bytes([number]) for number in range(35)])


def spoiled(proof):
    flipped = [proof[:at] + bytes([proof[at] ^ 1]) + proof[at + 1 :] for at in range(0, len(proof), 32)]
    return [*flipped, proof + bytes(32), proof + b"\0", *([proof[:-32], proof[32:]] if proof else [])]


def test_reference_roots():
    assert [root.hex() for root in REFERENCE.roots] == ROOTS


@pytest.mark.parametrize(
    ("position", "size", "hashes"),
    [
        (0, 1, []),
        (0, 8, [LEAF_1, LEAVES_2_3, LEAVES_4_7]),
        (5, 8, [LEAF_4, LEAVES_6_7, ROOTS[4]]),
        (2, 3, [ROOTS[2]]),
        (1, 5, [ROOTS[1], LEAVES_2_3, LEAF_4]),
    ],
)
def test_reference_inclusion_proofs(position, size, hashes):
    assert merkle.inclusion_proof(position, size, REFERENCE.subtree).hex() == "".join(hashes)


@pytest.mark.parametrize(
    ("old", "size", "hashes"),
    [
        (1, 1, []),
        (1, 8, [LEAF_1, LEAVES_2_3, LEAVES_4_7]),
        (6, 8, [LEAVES_4_5, LEAVES_6_7, ROOTS[4]]),
        (2, 5, [LEAVES_2_3, LEAF_4]),
    ],
)
def test_reference_consistency_proofs(old, size, hashes):
    assert merkle.consistency_proof(old, size, REFERENCE.subtree).hex() == "".join(hashes)


def test_a_frontier_gives_the_same_roots():
    frontier = merkle.Frontier()
    for leaf, root in zip(LONGER.leaves, LONGER.roots[1:], strict=True):
        frontier.append(leaf)
        assert frontier.root() == root


def test_only_the_true_inclusion_proof_holds():
    for size, root in enumerate(LONGER.roots):
        for position, leaf in enumerate(LONGER.leaves[:size]):
            proof = merkle.inclusion_proof(position, size, LONGER.subtree)
            assert [at for at in range(-1, size + 2) if merkle.is_included(leaf, at, proof, size, root)] == [position]
            assert not merkle.is_included(bytes(32), position, proof, size, root)
            assert not any(merkle.is_included(leaf, position, bad, size, root) for bad in spoiled(proof))


def test_only_the_true_consistency_proof_holds():
    for size, root in enumerate(LONGER.roots):
        for old, old_root in enumerate(LONGER.roots[1 : size + 1], 1):
            proof = merkle.consistency_proof(old, size, LONGER.subtree)
            assert merkle.is_consistent(old, old_root, proof, size, root)
            assert merkle.is_consistent(size, root, b"", old, old_root) == (old == size)
            assert not merkle.is_consistent(old, bytes(32), proof, size, root)
            assert not merkle.is_consistent(old, old_root, proof, size, bytes(32))
            assert not any(merkle.is_consistent(old, old_root, bad, size, root) for bad in spoiled(proof))


def test_the_longest_log_takes_few_reads_and_its_proofs_fit_a_message():
    reads = []

    def subtree(level, index):
        reads.append(level)
        return hashlib.sha256().digest()

    size = (1 << 53) - 1
    assert len(merkle.inclusion_proof(0, size, subtree)) <= limits.MAX_PATH_BYTES
    assert len(merkle.consistency_proof(3, size, subtree)) <= limits.MAX_PATH_BYTES
    merkle.completed_by(bytes(32), size, subtree)
    assert len(reads) <= 5 * 53
