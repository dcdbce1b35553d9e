import json
import random
from datetime import timedelta

import polars as pl
import pytest

from tests.support.server import ROOT
from threadledger.errors import BadInput
from threadledger.processors.policy import DEFAULT_TEXT, Policy, PolicyTimeline, compute_action_digest, lint

EXAMPLE = Policy.parse((ROOT / "examples" / "policy.yaml").read_text())


def test_first_matching_rule_applies():
    verdict = EXAMPLE.evaluate_action("issue_refund", {"amount": 9000})
    assert (verdict.effect, verdict.rule, verdict.roles) == ("hold", "very-large-refunds", ("finance",))
    assert (verdict.quorum, verdict.expires, verdict.risk) == (2, timedelta(days=2), "high")
    assert EXAMPLE.evaluate_action("Issue Refund", {"amount": 501}).rule == "large-refunds"
    assert EXAMPLE.evaluate_action("deploy_web", {}, environment="production").roles == ("security-lead",)
    assert EXAMPLE.evaluate_action("deploy_web", {}, environment="staging").effect == "allow"
    assert EXAMPLE.evaluate_action("never_heard_of", {}, agent="research").effect == "deny"


@pytest.mark.parametrize(
    ("when", "arguments", "restricting", "allowing"),
    [
        ("{n: {above: 500}}", {"n": 500}, False, False),
        ("{n: {above: 500}}", {"n": 500.01}, True, True),
        ("{n: {above: 500}}", {"n": "600"}, True, True),
        ("{n: {above: 500}}", {}, False, False),
        ("{n: {above: 500}}", {"n": "$1,000"}, True, False),
        ("{n: {above: 500}}", {"n": "NaN"}, True, False),
        ("{n: {above: 500}}", {"n": float("inf")}, True, False),
        ("{n: {above: 500}}", {"n": {"value": 9}}, True, False),
        ("{n: {above: 500}}", '{"n": 60', True, False),
        ("{n: {above: 500}}", "{'n': 60, 'rush': True, 'note': None, 'path': 'C:\\d'}", False, False),
        ("{n: {above: 500}}", "{'n': (501, 600)}", True, True),
        ("{n: {above: 500}}", "{'n': 60", True, False),
        ("{n: {above: 500}}", "{'n': 1e999}", True, False),
        ("{n: {above: 500}}", "{'n': Decimal('60')}", True, False),
        ("{n: {above: 500}}", "{'n': 60, 'tags': {'a', 'b'}}", True, False),
        pytest.param("{n: {above: 500}}", "{'n': 60, 'a': " + "[" * 9000 + "]" * 9000 + "}", True, False, id="deep"),
        pytest.param("{n: {above: 500}}", "{'n': " + "-" * 60_000 + "1}", True, False, id="chained"),
        pytest.param("{n: {above: 500}}", repr({"n": 60, "a": "x" * 2**16}), True, False, id="long"),
        ("{n: {above: 500}}", 600, True, True),
        ("{n: {above: 500}}", [1, 600], True, False),
        ("{command: {matches: '^rm '}}", "ls -l", False, False),
        ("{command: {matches: '^rm '}}", "rm -r build", True, True),
        ("{reason: {present: false}}", "ls -l", True, False),
        ("{n: {at_least: 0.1, below: 5}}", {"n": 0.1}, True, True),
        ("{a.b: {at_most: 5}}", {"a": [{"b": 1}, {"b": 9}]}, True, False),
        ("{a.b: 1}", {"a.b": 1.0}, True, True),
        ("{a: [no, SE]}", {"a": "NO"}, True, True),
        ("{a: {equals: true}}", {"a": True}, True, True),
        ("{a: {none_of: [x]}, b: {present: false}}", {"a": "y", "b": None}, True, True),
        ("{a: {none_of: [x]}, b: {present: true}}", {"a": "y"}, False, False),
        ("{to: {matches: '@corp$'}}", {"to": ["a@corp", "b@else"]}, True, False),
        ("{to: {not_matches: '^(a+)+$'}}", {"to": "a" * 5000 + "!"}, True, True),
    ],
)
def test_conditions_fail_closed(when, arguments, restricting, allowing):
    for effect, expected in (("deny", restricting), ("allow", allowing)):
        policy = Policy.parse(f"rules: [{{name: r, when: {when}, effect: {effect}}}]")
        assert (policy.evaluate_action("t", arguments).rule == "r") == expected, effect


def test_verdict_without_arguments():
    assert EXAMPLE.decide_tool("issue_refund", "", "", "").effect == "unknown"
    assert EXAMPLE.decide_tool("send_email", "", "", "").effect == "allow"


def test_model_name_variants():
    def get_effect(*names):
        return EXAMPLE.decide_model(*names, "", "production").effect

    assert get_effect("gpt-4o-mini", "my-deployment", "azure") == get_effect("", "anthropic/claude-x", "") == "allow"
    assert get_effect("llama", "llama", "ollama") == "deny"
    assert get_effect("", "", "") == "unknown"


def test_digest_ignores_formatting():
    rng = random.Random(1)
    for _ in range(200):
        arguments = {f"k{n}": rng.choice([n, "é1.0", [n, {"x": n}], None, 0.5]) for n in range(rng.randrange(6))}
        shuffled = dict(rng.sample(list(arguments.items()), len(arguments)))
        reformatted = json.dumps(json.loads(json.dumps(shuffled), parse_int=float), indent=2)
        digest = compute_action_digest("Send Email", arguments)
        assert (
            digest
            == compute_action_digest("send_email", reformatted)
            == compute_action_digest("send_email", repr(shuffled))
        )
        assert digest not in (
            compute_action_digest("send_sms", arguments),
            compute_action_digest("send_email", arguments | {"z": 1}),
        )
    assert compute_action_digest("t", {"n": 1}) != compute_action_digest("t", {"n": "1"})
    assert compute_action_digest("t", "[" * 600 + "]" * 600) != compute_action_digest("t", "[" * 601 + "]" * 601)


def test_governing_version_by_timestamp():
    timeline = (
        PolicyTimeline().with_version("name: a", 100).with_version("name: b", 200).with_version("name: b\r\n", 300)
    )
    spans = pl.DataFrame({"start": [0, 199, 200, 999], "received": 1000})
    assert timeline.find_governing_indexes(spans, "start").tolist() == [0, 0, 1, 1]
    assert len(timeline.versions) == 2
    assert PolicyTimeline().current.text == DEFAULT_TEXT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the policy is empty"),
        ("tools:\n  a: {risk: severe}", "line 2: tools.a.risk: should be 'low', 'medium', 'high' or 'critical'"),
        ("rules:\n- name: r\n  tools: a", "line 2: rules[1]: `effect` is required"),
        ("rules:\n- {name: r, effect: deny}", "a selector such as `tools` or `models` is required"),
        ("rules:\n- {name: r, tools: [], effect: deny}", "the list is empty"),
        ("rules:\n- name: r\n  tools: a, b\n  effect: deny", "line 3: rules[1].tools: a name cannot contain a comma"),
        ("rules:\n- {name: r, models: a, approval: {}}", "requires `effect: allow` or `effect: deny`"),
        ("rules:\n- {name: r, tools: a, effect: allow, approval: {}}", "`approval` requires `effect: hold`"),
        ("rules:\n- name: r\n  effect: deny\n  when:\n    n: '> 5'", "line 5: rules[1].when.n: expected a mapping"),
        ("rules:\n- {name: r, effect: deny, when: {n: {above: 1,000}}}", "unknown key"),
        ("rules:\n- {name: r, effect: deny, when: {n: {above: }}}", "`above` has no value"),
        ("rules:\n- {name: r, effect: deny, when: {n: {matches: '('}}}", "not an RE2 pattern"),
        ("rules:\n- &r {name: r, tools: a, effect: deny}\n- *r", "2 entries are named `r`"),
        ("changes:\n  expires: 5", "line 2: changes.expires: should be a duration"),
        ("name: a\nchanges:", "line 2: changes: has no value"),
        ("budgets: [{name: b}]", "at least one limit is required"),
        ("findings: {severity: {stalled: low}}", "should be 'unapproved_action'"),
    ],
)
def test_validation_error_message(text, message):
    with pytest.raises(BadInput) as error:
        Policy.parse(text)
    assert message in str(error.value)
    assert "\n" not in str(error.value)


def test_unreachable_rule_warning():
    text = """rules:
    - {name: large, tools: "refund*", when: {n: {above: 500}}, effect: hold}
    - {name: huge, tools: refund, when: {n: {above: 5000}}, effect: deny}
    - {name: small, tools: refund, when: {n: {above: 5}}, effect: allow}
    - {name: money, data_class: financial, effect: deny}
    """
    assert [warning.partition(" can")[0] for warning in lint.find_warnings(Policy.parse(text))] == [
        "line 3: rule huge",
        "line 5: rule money",
    ]
    large_policy = Policy.parse((ROOT / "benchmarks" / "policy-50.yaml").read_text())
    assert lint.find_warnings(EXAMPLE) == lint.find_warnings(large_policy) == []
