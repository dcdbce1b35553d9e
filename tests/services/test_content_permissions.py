"""Filters that can probe content are rejected by the service itself, whichever adapter calls it.

The services get no ClickHouse client, so a check that came after a query would fail these tests too.
"""

import pytest

from threadledger.errors import ForbiddenError
from threadledger.governance.auth.identity import Identity, Permission
from threadledger.services.threads import ThreadQuery, ThreadService
from threadledger.services.usage import UsageQuery, UsageService

TOTALS_READER = Identity("default", "analyst", permissions=frozenset({Permission.READ_TOTALS}), credential="key:1")


@pytest.mark.parametrize("query", [ThreadQuery(q="refund"), ThreadQuery(attribute=["plan=gold"])])
def test_thread_search_requires_read_content(query):
    with pytest.raises(ForbiddenError, match="read_content"):
        ThreadService(client=None, get_erasure_time=None).list_threads(TOTALS_READER, query)


def test_first_messages_are_empty_without_read_content():
    assert ThreadService(client=None, get_erasure_time=None).get_first_messages(TOTALS_READER, ["t"]) == {}


@pytest.mark.parametrize("query", [UsageQuery(attribute=["plan=gold"]), UsageQuery(group_by=["attribute:plan"])])
@pytest.mark.parametrize(
    ("method_name", "arguments"), [("get_usage", ()), ("export_usage", ()), ("get_sums", (["cost_usd"], 10))]
)
def test_usage_by_attribute_requires_read_content(query, method_name, arguments):
    service = UsageService(client=None, audit_log=None)
    with pytest.raises(ForbiddenError, match="read_content"):
        getattr(service, method_name)(TOTALS_READER, query, *arguments)
