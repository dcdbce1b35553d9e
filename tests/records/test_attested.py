"""Properties that hold for every registered attested record class."""

from dataclasses import fields, replace
from typing import Any, Union, get_args, get_origin

import pytest

from threadledger.records import packing
from threadledger.records.attested import registry
from threadledger.records.attested.base import AttestedRecord
from threadledger.records.attested.holds import HoldPlaced
from threadledger.records.batch import Batch
from threadledger.records.packing import Part

all_record_types = pytest.mark.parametrize("record_type", registry.TYPES_BY_NAME.values(), ids=registry.TYPES_BY_NAME)


def build_value(annotation, text):
    annotation = getattr(annotation, "__value__", annotation)
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Union:
        return build_value(arguments[0], text)
    if origin is list:
        return [build_value(arguments[0], text)]
    if origin is tuple:
        return tuple(build_value(argument, text) for argument in arguments if argument is not ...)
    if origin is dict:
        return {text: build_value(arguments[1], text)}
    return {str: text, Any: text, int: len(text), float: 0.5, bool: True}[annotation]


def build_instance(record_type):
    annotations = {record_field.name: record_field.type for record_field in fields(record_type)}
    values = {name: build_value(annotations[name], name) for name in record_type.get_attributes()}
    return record_type(tenant="acme", **values)


def pack_record(instance):
    return packing.pack_batch(Batch.from_records([instance.to_record()]), lambda _: Part.CONTENT, b"seed")


def unpack_record(packed):
    return packing.unpack_batch(packed).to_records()[0]


@all_record_types
def test_round_trip(record_type):
    instance = build_instance(record_type)
    assert registry.parse_record(unpack_record(pack_record(instance))) == instance


@all_record_types
def test_erased_fields_are_none(record_type):
    instance = build_instance(record_type)
    erased = {name: None for name, attribute in record_type.get_attributes().items() if attribute.part != Part.ENVELOPE}
    packed = pack_record(instance).drop_columns(["content", "personal"])
    assert registry.parse_record(unpack_record(packed)) == replace(instance, **erased)


@all_record_types
def test_mistyped_fields_parse_as_missing(record_type):
    record = unpack_record(pack_record(build_instance(record_type)))
    mistyped = replace(record, attributes=dict.fromkeys(record.attributes, object()))
    assert record_type.from_record(mistyped) == record_type.from_record(replace(record, attributes={}))


@all_record_types
def test_attribute_keys_are_unique(record_type):
    keys = [attribute.key for attribute in record_type.get_attributes().values()]
    assert len(keys) == len(set(keys))


def test_names_are_unique():
    record_types = {subclass for subclass in registry._iterate_subclasses(AttestedRecord) if subclass.NAME}
    assert len({record_type.NAME for record_type in record_types}) == len(record_types) > 20


def test_stored_bytes():
    hold = HoldPlaced(tenant="acme", actor="admin", hold_id="h1", covers_tenant=False, reason="", user="u1")
    (row,) = pack_record(hold).to_pylist()
    assert row["envelope"] == b"\xffactor\xfesadmin\xffhold\xfesh1\xffeverything\xfebfalse\xffreason\xfes"
    assert (row["content"], row["personal"]) == (b"", b"\xffuser.id\xfesu1")


def test_field_without_part_is_rejected():
    class UndeclaredField(AttestedRecord):
        comment: str

    with pytest.raises(TypeError, match=r"UndeclaredField\.comment"):
        UndeclaredField(tenant="acme", comment="text").to_record()
