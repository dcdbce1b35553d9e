from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from threadledger.common import formatting
from threadledger.errors import BadInput
from threadledger.governance.approvals.edit_values import is_part_of_target, parse_edited_value


@pytest.mark.parametrize(
    ("original", "text", "expected"),
    [
        (1880000, "1,500,000.00", 1500000),
        (1880000, " 630.5 ", 630.5),
        (12.5, "1,500", 1500.0),
        ("1880000.00", "1,500,000.00", "1500000.00"),
        ("1880000", "1,500,000", "1500000"),
        ("2.250", "1.500", "1.500"),
        ("2.4", '"2.4.1"', "2.4.1"),
        ("123", "007", "007"),
        ("A-1", "1,500", "1,500"),
        ("900", "800 ", "800"),
        ("123", '"A-7"', "A-7"),
        ([{"sum": 900}], '[{"sum": "1,500"}]', [{"sum": 1500}]),
        ({"sum": "900.00"}, '{"sum": 800.10}', {"sum": "800.10"}),
        ({"sum": "900.00"}, '{"sum": "1,500.00"}', {"sum": "1500.00"}),
        ({"version": "2.4", "sum": 9}, '{"version": "2.4.1", "sum": null}', {"version": "2.4.1", "sum": None}),
        ([900, 20], '[1, 500, "1,500"]', [1, 500, "1,500"]),
        ([900, 20], "[1,2,300]", [1, 2, 300]),
        (True, "false", False),
        (None, '{"a": 1}', {"a": 1}),
    ],
)
def test_edited_value_keeps_its_type(original, text, expected):
    assert repr(parse_edited_value(original, text, "amount")) == repr(expected)


@pytest.mark.parametrize("original", [1880000, 12.5, "1880000.00", "1880000"])
@pytest.mark.parametrize("text", ["1.500", "1,5", "1.500.000", "1.500,00", "1 500", "0,500", "$1,500", "15,00,000"])
def test_ambiguous_number_is_refused(original, text):
    with pytest.raises(BadInput, match=r"^amount "):
        parse_edited_value(original, text, "amount")


@pytest.mark.parametrize(
    ("original", "text"),
    [(5, "true"), (5, "NaN"), (5, "1e999"), (5.5, "0.1234567890123456789"), ("5.00", ""), (True, "1"), ([1], "{}")],
)
def test_value_of_another_type_is_refused(original, text):
    with pytest.raises(BadInput, match=r"^amount must be"):
        parse_edited_value(original, text, "amount")


@pytest.mark.parametrize(
    ("original", "text"),
    [
        *(("900", text) for text in ("$800", "1k", "", "800 USD")),
        ([900, 20], "[1,500, 20]"),
        ({"sum": 900}, '{"sum": 1.500}'),
        ({"sum": 900}, '{"sum": "1k"}'),
    ],
)
def test_mistyped_amount_is_refused(original, text):
    with pytest.raises(BadInput, match=r"^amount\b"):
        parse_edited_value(original, text, "amount")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(-(10**20), 10**20))
def test_printed_amount_round_trips(cents):
    decimal_text = str(Decimal(cents).scaleb(-2))
    assert parse_edited_value("1.00", formatting.format_write_value(decimal_text), "amount") == decimal_text
    assert parse_edited_value(1, formatting.format_write_value(cents), "amount") == cents


def test_target_matches_whole_tokens_only():
    values = ["EMEA", "eme", 7, 77, "north-east", "", True]
    assert [value for value in values if is_part_of_target(value, "rows/emea/7/north_east")] == [
        "EMEA",
        7,
        "north-east",
    ]
