"""The versions of the policy, and the diffs between them."""

from fastapi import Request, Response

from threadledger.api.authorization import TotalsReader
from threadledger.api.dependencies import PolicyServiceDep
from threadledger.processors.policy import Policy
from threadledger.web.line_diff import compute_line_diff
from threadledger.web.page_route import create_page_router
from threadledger.web.rendering import render_page

router = create_page_router()


@router.get("/policies")
def show_active_policy(
    request: Request, policies: PolicyServiceDep, caller: TotalsReader, against: str | None = None
) -> Response:
    return show_policy_version(request, policies, caller, "current", against)


@router.get("/policies/{name}")
def show_policy_version(
    request: Request, policies: PolicyServiceDep, caller: TotalsReader, name: str, against: str | None = None
) -> Response:
    policy = policies.get_version(name, against)
    return render_page(
        request,
        "policies",
        caller,
        versions=policies.list_versions().items,
        policy=policy,
        document=Policy.parse(policy.text).document,
        diff_lines=compute_line_diff(policies.get_version(policy.against).text, policy.text) if policy.against else [],
    )
