from types import SimpleNamespace

import pytest

from tests.support import otlp
from tests.support.identity import Caller, create_operator
from tests.support.server import Server
from tests.web import sample_data
from tests.web.oidc_provider import SignInProvider
from threadledger.web import urls


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A server with an issuer and keys. It has the markup thread, a proposal in it, and the thread `long`."""
    directory = tmp_path_factory.mktemp("pages")
    (directory / "policy.yaml").write_text(sample_data.POLICY)
    with (
        SignInProvider() as provider,
        Server(directory / "data", "--policy", directory / "policy.yaml", *provider.options) as server,
    ):
        create_operator(server).call_api("PUT", "policy", {"text": sample_data.POLICY.replace("about", "changed")})
        agent = Caller.create(server, "ingest", name=sample_data.build_name("key"))
        read_permissions = ("read_totals", "read_content")
        reviewer = Caller.create(
            server,
            *read_permissions,
            "approve",
            "administer",
            person=sample_data.build_name("person"),
            roles=[sample_data.ROLE],
        )
        tool = sample_data.send_markup_thread(server, agent.headers)
        proposal = agent.propose(sample_data.build_proposal(), thread_id=sample_data.THREAD)
        server.send(
            otlp.encode_traces(*sample_data.build_conversation("long", "Count to 130.", call_count=130)),
            headers=agent.headers,
        )
        server.wait_for_backlog()
        span = f"/traces/{tool.trace_id.hex()}/spans/{tool.span_id.hex()}"
        thread = urls.build_thread_url(sample_data.THREAD)
        yield SimpleNamespace(
            server=server,
            url=server.url,
            provider=provider,
            agent=agent,
            reviewer=reviewer,
            thread=thread,
            span=span,
            totals_pages=[
                *("/", "/?by=agent", "/threads", "/findings", "/policies", "/ledger", "/connect"),
                *(f"/costs?by={by}" for by in ("model", "user", "tool")),
                *(thread + suffix for suffix in ("", "/spans", "/checkpoints", "/findings")),
            ],
            content_pages=[
                span,
                f"{span}/why",
                urls.build_thread_url(sample_data.THREAD, "/checkpoint", id=sample_data.build_name(1)),
                f"{thread}/approvals",
                *("/approvals", "/approvals/history", "/ledger/audit", f"/approvals/{proposal['id']}"),
            ],
        )
