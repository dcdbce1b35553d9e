"""Checks a store against a key and seals that a client saw earlier. The client and the server both run this."""

from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from threadledger.errors import BadInput, ConflictError, NotFoundError
from threadledger.ledger import merkle
from threadledger.ledger.signed_notes import PublicKey, Seal, resolve_successors
from threadledger.ledger.verification.violations import Violation

Json = Mapping[str, Any]


class TrustedState(BaseModel):
    """The key and seals that a client recorded at its last passing verification of a store."""

    model_config = ConfigDict(extra="forbid")

    public_key: Annotated[str, AfterValidator(lambda text: str(PublicKey.parse(text)))] | None = None
    seals: list[Annotated[str, AfterValidator(lambda text: str(Seal.parse(text)))]] = Field(
        default=[], max_length=10_000, description="The latest seal of each log"
    )


def select_latest_seals(seals: Iterable[Seal]) -> list[str]:
    return list({seal.log_id: str(seal) for seal in sorted(seals, key=lambda seal: seal.size)}.values())


def check_trusted_state(
    trusted_state: TrustedState, get_proof: Callable[[str, int], Json], get_ledger: Callable[[], Json]
) -> tuple[list[Violation], TrustedState]:
    """Return the store's conflicts with `trusted_state`, and the state to trust next if there are none.

    `get_proof(log_id, old_size)` and `get_ledger()` return the response bodies of the API routes. Neither is trusted.
    """
    violations: list[Violation] = []
    old_seals = list(map(Seal.parse, trusted_state.seals))
    proven_seals = {old_seal.log_id: _prove_extension(old_seal, get_proof) for old_seal in old_seals if old_seal.size}
    ledger = get_ledger()  # after the proofs, so that it has the handover to any key that signed their seals
    reported_seals = [Seal.parse(entry["note"]) for entry in ledger["seals"]]
    seals = {seal.log_id: seal for seal in reported_seals}
    for old_seal in old_seals:
        if new_seal := proven_seals.get(old_seal.log_id):
            seals[old_seal.log_id] = new_seal
        elif old_seal.log_id not in seals:
            message = f"log {old_seal.log_id}: it is missing, but your seal has size {old_seal.size}"
            violations.append(Violation(kind="vanished", message=message, log_id=old_seal.log_id))
        elif old_seal.size:
            message = (
                f"log {old_seal.log_id}: the server cannot prove that it extends your seal at size {old_seal.size}"
            )
            violations.append(Violation(kind="rewritten", message=message, log_id=old_seal.log_id))
    if trusted_state.public_key:
        keys = resolve_successors([PublicKey.parse(trusted_state.public_key)], ledger["handovers"])
        server_seal = seals[reported_seals[0].log_id] if reported_seals else None
        if PublicKey.parse(ledger["public_key"]) not in keys or not (
            server_seal and server_seal.note.is_signed_by(keys)
        ):
            message = (
                f"the store is not sealed with the trusted key {trusted_state.public_key}, nor with a successor of it"
            )
            violations.append(Violation(kind="seal", message=message))
    return violations, TrustedState(public_key=ledger["public_key"], seals=list(map(str, seals.values())))


def _prove_extension(old_seal: Seal, get_proof: Callable[[str, int], Json]) -> Seal | None:
    """Return the log's latest seal if the server's proof shows that it extends `old_seal`."""
    try:
        response = get_proof(old_seal.log_id, old_seal.size)
        new_seal, path = Seal.parse(response["seal"]), list(map(b64decode, response["proof"]))
    except BadInput, ConflictError, NotFoundError, ValueError:
        return None
    is_proven = new_seal.log_id == old_seal.log_id and merkle.verify_consistency(
        new_seal.root, new_seal.size, old_seal.root, old_seal.size, path
    )
    return new_seal if is_proven else None
