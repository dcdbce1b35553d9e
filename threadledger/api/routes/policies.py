"""The versions of the policy, submission of a new one, and dry runs on stored threads."""

from fastapi import APIRouter

from threadledger.api.authorization import ContentReader, ServerOperator, TotalsReader
from threadledger.api.dependencies import PolicyDryRunServiceDep, PolicyServiceDep
from threadledger.services.policies import PolicyDetail, PolicyDraft, PolicyHistory, PolicySubmission
from threadledger.services.policy_dry_run import DryRunRequest, DryRunResult

router = APIRouter(prefix="/api/v1", tags=["policies"])


@router.get("/policies")
def list_policy_versions(service: PolicyServiceDep, _: TotalsReader) -> PolicyHistory:
    return service.list_versions()


@router.get("/policies/{version}")
def get_policy_version(
    service: PolicyServiceDep, _: TotalsReader, version: str, against: str | None = None
) -> PolicyDetail:
    """`version` is `current`, a version or a prefix of one. `against` defaults to the previous version."""
    return service.get_version(version, against)


@router.put("/policy")
def submit_policy(service: PolicyServiceDep, caller: ServerOperator, draft: PolicyDraft) -> PolicySubmission:
    """Activate a new version, unless the active version requires approval of changes."""
    return service.submit_policy(caller, draft)


@router.post("/policy/test")
def dry_run_policy(service: PolicyDryRunServiceDep, caller: ContentReader, request: DryRunRequest) -> DryRunResult:
    """Evaluate a draft without writing. Requires `read_content`, because a draft's conditions can probe arguments."""
    return service.run_draft(caller, request)
