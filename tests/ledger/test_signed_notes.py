import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from threadledger.ledger.signed_notes import PublicKey, Seal, SignedNote, find_seals, resolve_successors, sign_handover


def test_note_from_go_implementation_verifies():
    """The example of Go's golang.org/x/mod/sumdb/note package."""
    key = PublicKey.parse("PeterNeumann+c74f20a3+ARpc2QcUPDhMQegwxbzhKqiBfsVkmqq/LDE4izWy10TW")
    note = (
        "If you think cryptography is the answer to your problem,\nthen you don't know what your problem is.\n\n"
        "— PeterNeumann x08go/ZJkuBS9UG/SffcvIAQxVBtiFupLLr8pAcElZInNIuGUgYN1FFYC2pZSNXgKvqfqdngotpRZb6KE6RyyBwJnAM=\n"
    )
    assert SignedNote.parse(note).is_signed_by([key])
    assert not SignedNote.parse(note.replace("answer", "cause")).is_signed_by([key])


def test_seal_requires_same_text_and_key():
    private_key = Ed25519PrivateKey.generate()
    text = str(Seal.sign("a1", 5, bytes(32), private_key))
    key = PublicKey.parse(str(PublicKey.from_private_key(private_key)))
    assert Seal.parse(text).note.is_signed_by([key])
    assert not Seal.parse(text.replace("\n5\n", "\n6\n")).note.is_signed_by([key])
    assert not Seal.parse(text).note.is_signed_by([PublicKey.from_private_key(Ed25519PrivateKey.generate())])


def test_find_seals_skips_truncated_copy():
    seals = [str(Seal.sign("a1", size, bytes(32), Ed25519PrivateKey.generate())) for size in (1, 2, 3)]
    text = seals[0] + "\n" + seals[1][:30] + "\n" + seals[2].rstrip()
    for content in (text.encode(), text.replace("\n", " \r\n").encode("utf-8-sig"), text.encode("utf-16")):
        assert list(find_seals(content)) == [seals[0], seals[2]]


def test_handovers_are_one_directional():
    first, second, third = (Ed25519PrivateKey.generate() for _ in range(3))
    keys = [PublicKey.from_private_key(private_key) for private_key in (first, second, third)]
    chain = [str(sign_handover(first, keys[1])), str(sign_handover(second, keys[2]))]
    assert resolve_successors(keys[:1], chain) == set(keys)
    assert resolve_successors(keys[1:2], chain) == set(keys[1:])
    forged = SignedNote(sign_handover(first, keys[2]).text).add_signature(third)
    assert resolve_successors(keys[:1], [str(forged)]) == {keys[0]}


def test_key_with_wrong_id_is_rejected():
    with pytest.raises(ValueError, match="copied incorrectly"):
        PublicKey.parse("PeterNeumann+c74f20a3+ARpc2QcUPDhMQegwxbzhKqiBfsVkmqq/LDE4izWy10TX")
