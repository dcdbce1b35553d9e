from threadledger.cli.trust_file import TrustFile
from threadledger.ledger.verification.trust import TrustedState


def test_discard_if_created_preserves_existing_entry():
    trust_file = TrustFile("http://127.0.0.1:4318")
    with trust_file.discard_if_created(), trust_file.lock():
        trust_file.write(TrustedState())
    assert trust_file.read() is None
    trust_file.write(TrustedState())
    with trust_file.discard_if_created():
        pass
    assert trust_file.read() == TrustedState()
