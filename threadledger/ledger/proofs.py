"""Serves the latest seals, and inclusion and consistency proofs."""

from datetime import datetime

from pydantic import BaseModel, Field

from threadledger.common.timestamps import ns_to_datetime
from threadledger.errors import BadInput, ConflictError, NotFoundError, UnavailableError
from threadledger.ledger import merkle, tree_reader
from threadledger.ledger.sealer import Sealer
from threadledger.ledger.signed_notes import Seal, to_base64
from threadledger.pipeline.pipeline import Pipeline
from threadledger.storage.clickhouse.client import ClickHouseClient
from threadledger.storage.queries import seals
from threadledger.storage.queries.seals import SealRow

_CORRUPT_TREE_MESSAGE = "the stored tree does not match its seal; run `threadledger verify`"


class SealInfo(BaseModel):
    log_id: str
    size: int = Field(description="The number of records that it covers")
    sealed: datetime
    public_key: str
    note: str = Field(description="The C2SP checkpoint")

    @classmethod
    def from_row(cls, row: SealRow) -> SealInfo:
        return cls.model_validate(row._asdict() | {"sealed": ns_to_datetime(row.sealed)})


class LedgerStatus(BaseModel):
    public_key: str = Field(description="This server's key, for `threadledger verify FILE --key`")
    handovers: list[str] = Field(description="Signed notes in which each earlier key names its successor, oldest first")
    last_sealed: datetime | None
    unsealed_records: int
    seals: list[SealInfo] = Field(description="The latest seal of each log")


class InclusionProof(BaseModel):
    log_id: str
    seq: int
    leaf: str
    proof: list[str] = Field(description="RFC 9162 inclusion path, in base64, from the leaf up")
    seal: str


class ConsistencyProof(BaseModel):
    log_id: str
    old_size: int
    proof: list[str] = Field(description="RFC 9162 consistency path, in base64")
    seal: str


class ProofReader:
    """In each method, `size` selects an earlier seal. The default is the log's latest seal."""

    def __init__(self, client: ClickHouseClient, pipeline: Pipeline, sealer: Sealer) -> None:
        self._client, self._pipeline, self._sealer = client, pipeline, sealer

    def get_ledger_status(self) -> LedgerStatus:
        sealer, end_offsets = self._sealer, self._pipeline.end_offsets
        rows = [*filter(None, [sealer.latest_seal]), *sealer.other_logs.latest.values()]
        remote_unsealed_count = sum(
            max(end_offsets.get(row.log_id, 0) - row.size, 0) for row in rows if row.log_id != self._pipeline.log_id
        )
        return LedgerStatus(
            public_key=str(sealer.keyring.public_key),
            handovers=sealer.keyring.handovers,
            last_sealed=max((ns_to_datetime(row.sealed) for row in rows if row.size), default=None),
            unsealed_records=sealer.unsealed_count + remote_unsealed_count,
            seals=[SealInfo.from_row(row) for row in rows],
        )

    def prove_inclusion(self, tenant: str, log_id: str, seq: int, size: int | None = None) -> InclusionProof:
        leaf = seals.find_leaf(self._client, tenant, log_id, seq)
        if not leaf:
            raise NotFoundError(f"there is no record {seq} in log {log_id!r}")
        seal = self._load_seal(log_id, size)
        if seq >= seal.size and size:
            raise BadInput(f"the seal at size {size} is older than record {seq}")
        if seq >= seal.size:
            raise UnavailableError("the record is not sealed yet")
        [path] = tree_reader.build_verified_proofs(self._client, seal, [seq], [leaf])
        if path is None:
            raise ConflictError(_CORRUPT_TREE_MESSAGE)
        return InclusionProof(
            log_id=log_id, seq=seq, leaf=to_base64(leaf), proof=list(map(to_base64, path)), seal=str(seal)
        )

    def prove_consistency(self, log_id: str, old_size: int, size: int | None = None) -> ConsistencyProof:
        seal = self._load_seal(log_id, size)
        if old_size > seal.size:
            raise BadInput(f"the seal covers {seal.size} records, which is fewer than old_size={old_size}")
        try:
            path = tree_reader.open_tree(self._client, log_id).build_consistency_proof(old_size, seal.size)
        except merkle.MissingHashesError:
            raise ConflictError(_CORRUPT_TREE_MESSAGE) from None
        return ConsistencyProof(log_id=log_id, old_size=old_size, proof=list(map(to_base64, path)), seal=str(seal))

    def _load_seal(self, log_id: str, size: int | None) -> Seal:
        if size is None:
            row = self._sealer.find_latest_seal(log_id)
        else:
            rows = seals.list_seals_by_size(self._client, log_id, [size])
            row = next(filter(self._sealer.parse_trusted_seal, rows), None)
        if not row:
            raise NotFoundError(
                f"there is no seal of log {log_id!r}" + (f" at size {size}" if size is not None else "")
            )
        return Seal.parse(row.note)
