"""Builds authentication."""

from threadledger.governance.auth.api_keys import ApiKeyStore
from threadledger.governance.auth.authenticator import Authenticator, build_issuer
from threadledger.runtime.wiring.core import Core


def build_authenticator(core: Core) -> Authenticator:
    settings, is_store_shared = core.settings, not core.client.is_embedded
    authenticator = Authenticator(
        ApiKeyStore(core.audit_log, core.pipeline.flush if is_store_shared else None),
        build_issuer(settings),
        core.local_token,
        is_store_shared=is_store_shared,
        listen_host=settings.host,
        data_dir=settings.data_dir,
    )
    return core.components.add(authenticator)
