"""Discovers the record classes of this package, and derives every list of record names from their declarations."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator

from threadledger.records import attested
from threadledger.records.attested.approvals import GateRecord
from threadledger.records.attested.base import NAME_PREFIX, AttestedRecord
from threadledger.records.attested.log import LinkRecord
from threadledger.records.record import Record


def _iterate_subclasses(base_type: type[AttestedRecord]) -> Iterator[type[AttestedRecord]]:
    for subclass in base_type.__subclasses__():
        yield subclass
        yield from _iterate_subclasses(subclass)


def _discover_types() -> dict[str, type[AttestedRecord]]:
    for module in pkgutil.iter_modules(attested.__path__):
        importlib.import_module(f"{attested.__name__}.{module.name}")
    types_by_name: dict[str, type[AttestedRecord]] = {}
    for record_type in _iterate_subclasses(AttestedRecord):
        if not (name := record_type.NAME):
            continue
        if not name.startswith(NAME_PREFIX):
            raise TypeError(f"{record_type.__name__}.NAME={name!r} must start with {NAME_PREFIX!r}")
        if (registered := types_by_name.setdefault(name, record_type)) is not record_type:
            raise TypeError(f"{registered.__name__} and {record_type.__name__} both have NAME={name!r}")
    return types_by_name


TYPES_BY_NAME = _discover_types()


def _select_names(predicate: Callable[[type[AttestedRecord]], bool]) -> tuple[str, ...]:
    return tuple(sorted(name for name, record_type in TYPES_BY_NAME.items() if predicate(record_type)))


def get_names(*base_types: type[AttestedRecord]) -> tuple[str, ...]:
    """Return the record names of `base_types` and of their subclasses."""
    return _select_names(lambda record_type: issubclass(record_type, base_types))


def parse_record(record: Record) -> AttestedRecord:
    """Return `record` as an instance of its class. A name that no class has gives an `AttestedRecord`."""
    return TYPES_BY_NAME.get(record.name, AttestedRecord).from_record(record)


NON_EXPIRING_NAMES = _select_names(lambda record_type: not record_type.EXPIRES)
NON_AUDIT_NAMES = _select_names(lambda record_type: not record_type.IN_AUDIT_TRAIL)
LOCALLY_CACHED_NAMES = _select_names(lambda record_type: record_type.IS_CACHED_LOCALLY)
SAFETY_JOURNAL_NAMES = _select_names(lambda record_type: record_type.IN_SAFETY_JOURNAL)
DERIVATION_NAMES = _select_names(lambda record_type: record_type.AFFECTS_DERIVATION)
DELETION_NAMES = _select_names(lambda record_type: record_type.AUTHORIZES_DELETION)
LINK_NAMES = get_names(LinkRecord)
GATE_NAMES = get_names(GateRecord)


def get_audit_details(record: Record) -> dict[str, object]:
    """Return the attributes of `record` that the audit trail shows besides its actor."""
    attributes = TYPES_BY_NAME.get(record.name, AttestedRecord).get_attributes().values()
    hidden_keys = {"actor", "credential", *(attribute.key for attribute in attributes if not attribute.in_audit_trail)}
    return {key: value for key, value in record.attributes.items() if key not in hidden_keys}
