import json

from hypothesis import given, settings
from hypothesis import strategies as st

from threadledger.governance.approvals import action_values
from threadledger.governance.approvals.models import Action, Write

json_scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
json_values = st.recursive(
    json_scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)
property_settings = settings(max_examples=100, derandomize=True, deadline=None)


def are_equal(left, right):
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(are_equal(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(are_equal, left, right, strict=True))
    return left == right and isinstance(left, bool) == isinstance(right, bool)


@property_settings
@given(json_values, json_values)
def test_digest_equality_matches_value_equality(left, right):
    assert (
        action_values.compute_keyed_digest(b"k", "p", left) == action_values.compute_keyed_digest(b"k", "p", right)
    ) == are_equal(left, right)
    assert action_values.compute_keyed_digest(b"k", "p", left) == action_values.compute_keyed_digest(
        b"k", "p", json.loads(json.dumps(left, sort_keys=True))
    )
    assert action_values.compute_keyed_digest(b"k", "p", left) != action_values.compute_keyed_digest(
        b"another", "p", left
    )


def test_large_integers_stay_distinct():
    assert action_values.to_canonical_json(10**30) != action_values.to_canonical_json(10**30 + 1)


@property_settings
@given(json_values, json_values)
def test_any_write_has_summary_and_change(before, after):
    action = Action(tool="t", write=Write(target="row", before=before, after=after))
    assert len(action_values.summarize_action(action).splitlines()) == 1
    assert action_values.build_policy_arguments(action)["write"]["change"]
