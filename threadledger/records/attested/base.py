"""The base class of attested records, and the functions that declare their fields."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from typing import Any, ClassVar, NamedTuple, NotRequired, Self, TypedDict, dataclass_transform, get_origin

from pydantic import TypeAdapter, ValidationError

from threadledger.records.packing import Part
from threadledger.records.record import Kind, Record

NAME_PREFIX = "threadledger."
THREAD_KEY = "gen_ai.conversation.id"
"""A tenant's record that has this attribute joins that thread: it appears in its timeline and its evidence file."""
USER_KEY = "user.id"

type SeqRanges = dict[str, list[tuple[int, int]]]
"""Half-open ranges of sequence numbers, by log id."""


class Actor(TypedDict):
    """The fields that identify who caused a record. Pass them to a record class as `**actor`."""

    actor: str
    credential: NotRequired[str]


class Attribute(NamedTuple):
    """How one field is stored."""

    part: Part
    key: str
    stores_none: bool = False
    in_audit_trail: bool = False


def envelope(key: str = "", *, default: Any = MISSING, stores_none: bool = False, in_audit_trail: bool = True) -> Any:
    """Declare a field that can never be erased, so it must contain neither content nor an end user's identifier.

    `key` is the stored attribute key, by default the field name. None is omitted unless `stores_none` is set.
    """
    return field(default=default, metadata={Attribute: Attribute(Part.ENVELOPE, key, stores_none, in_audit_trail)})


def content(key: str = "", *, default: Any = MISSING) -> Any:
    """Declare a field that erasure and content retention remove. It is then None."""
    return field(default=default, metadata={Attribute: Attribute(Part.CONTENT, key)})


def personal(key: str = "", *, default: Any = MISSING) -> Any:
    """Declare a field that identifies a person, and that erasure removes. It is then None."""
    return field(default=default, metadata={Attribute: Attribute(Part.PERSONAL, key)})


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(field, envelope, content, personal))
class _FrozenDataclass:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class AttestedRecord(_FrozenDataclass):
    """A record of one tenant. Subclasses are frozen dataclasses, and those without a `NAME` are abstract.

    Fields are stored in declaration order. Nothing in them is redacted: the caller does that.
    """

    NAME: ClassVar[str] = ""
    EXPIRES: ClassVar[bool] = True
    """Whether retention removes it, like the tenant's telemetry."""
    IN_AUDIT_TRAIL: ClassVar[bool] = True
    """Whether `GET /api/v1/audit` lists it, with its envelope fields."""
    IS_CACHED_LOCALLY: ClassVar[bool] = False
    """Whether the data directory keeps a copy, for a start without ClickHouse."""
    IN_SAFETY_JOURNAL: ClassVar[bool] = False
    """Whether it is copied outside the database, where a restore finds it. See `ReplayedRecord`."""
    AFFECTS_DERIVATION: ClassVar[bool] = False
    """Whether derived rows of all threads depend on it. Narrow verifications and evidence files then load it."""
    AUTHORIZES_DELETION: ClassVar[bool] = False
    """Whether it explains missing records or parts. Verifications and evidence files then load it."""

    tenant: str
    stored: Record = field(default_factory=Record, compare=False, repr=False)
    """The record that this was parsed from, with its `log_id`, `seq` and `received`. Empty until it is appended."""

    @classmethod
    @cache
    def get_attributes(cls) -> dict[str, Attribute]:
        """Return how each field is stored, by field name."""
        attributes = {}
        for record_field in fields(cls):
            if attribute := record_field.metadata.get(Attribute):
                attributes[record_field.name] = attribute._replace(key=attribute.key or record_field.name)
            elif record_field.name not in ("tenant", "stored"):
                raise TypeError(f"declare {cls.__name__}.{record_field.name} with envelope(), content() or personal()")
        return attributes

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Parse `record`. A missing or mistyped field gets its default, or else the empty value of its type.

        This never raises, because `verify` must be able to read a tampered record in order to report it.
        """
        values = {}
        for name, key, validate, build_fallback in _build_parsers(cls):  # type: ignore[arg-type]  # a class is hashable
            try:
                values[name] = validate(record.attributes[key]) if key in record.attributes else build_fallback()
            except ValidationError:
                values[name] = build_fallback()
        return cls(tenant=record.tenant, stored=record, **values)

    def to_record(self) -> Record:
        """Return the record to append. Each attribute key has a prefix that assigns it to its part."""
        attributes = {
            f"@{attribute.part.column}:{attribute.key}": value
            for name, attribute in self.get_attributes().items()
            if (value := getattr(self, name)) is not None or attribute.stores_none
        }
        return Record(Kind.ATTESTED, name=self.NAME, tenant=self.tenant, attributes=attributes)


class ServerRecord(AttestedRecord):
    """A record of the whole server. It is in no thread, and only operators see it in the audit trail."""

    EXPIRES = False

    tenant: str = ""


class ReplayedRecord(AttestedRecord):
    """A record that a restore must not undo: one that is newer than the backup is appended to the restored log."""

    EXPIRES = False
    IN_SAFETY_JOURNAL = True

    replayed_from: str | None = envelope(default=None)
    """`<log_id>/<seq>` of the original, if this record is such a copy."""
    original_time: str | None = envelope(default=None)


class _FieldParser(NamedTuple):
    name: str
    key: str
    validate: Callable[[Any], Any]
    build_fallback: Callable[[], Any]


@cache
def _build_parsers(record_type: type[AttestedRecord]) -> list[_FieldParser]:
    attributes = record_type.get_attributes()
    return [
        _FieldParser(
            record_field.name,
            attributes[record_field.name].key,
            _build_validator(record_field.type),  # type: ignore[arg-type]
            _build_fallback_factory(record_field.type, record_field.default),
        )
        for record_field in fields(record_type)
        if record_field.name in attributes
    ]


@cache
def _build_validator(annotation: Any) -> Callable[[Any], Any]:
    return TypeAdapter(annotation).validator.validate_python


def _build_fallback_factory(annotation: Any, default: Any) -> Callable[[], Any]:
    annotation = getattr(annotation, "__value__", annotation)  # resolves a `type` alias
    base_type = get_origin(annotation) or annotation
    if default is MISSING and base_type in (str, int, float, bool, list, dict):
        return base_type  # type: ignore[no-any-return]
    return lambda: None if default is MISSING else default
