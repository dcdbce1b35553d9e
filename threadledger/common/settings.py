"""The settings of `threadledger serve`. Each field is an option and a THREADLEDGER_* environment variable."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self


def _declare_option(default: Any, help_text: str, **typer_options: Any) -> Any:
    metadata = {"help": help_text, **typer_options}
    if default == []:
        return field(default_factory=list, metadata=metadata)
    return field(default=default, metadata=metadata)


DEFAULT_DATA_DIR = Path("threadledger-data")
ADDRESS_FILE = "server.json"  # the URL and the local token of the running server
SETTINGS_FILE = "settings.json"  # the settings that a command needs to open the data directory
RESTORING_FILE = "restoring"  # a marker that exists until a restore completes
LOCK_FILE = "lock"
DIGEST_KEY_FILE = "digest.key"
SET_ASIDE_DIRECTORY = "set-aside"
_PERSISTED_FIELDS = ("clickhouse_url", "cluster", "coordinator_url", "thread_attribute", "user_attribute", "seal_copy")
_PERSISTED_PATH_FIELDS = ("seal_key", "digest_key_file")


@dataclass(frozen=True)
class Settings:
    data_dir: Path = _declare_option(DEFAULT_DATA_DIR, "Directory for the spool, the keys and the embedded ClickHouse.")
    clickhouse_url: str | None = _declare_option(
        None, "Use a ClickHouse server: http[s]://user:password@host:8123/database."
    )
    cluster: str | None = _declare_option(None, "Replicate and shard the tables over this ClickHouse cluster.")
    spool_limit_mb: int = _declare_option(4096, "Respond with 503 once the spool holds this many MiB.", min=1)

    host: str = _declare_option("127.0.0.1", "Address to listen on. Any but loopback needs credentials.")
    http_port: int = _declare_option(4318, "Port for OTLP/HTTP, the API and the pages.", min=0, max=65535)
    grpc_port: int = _declare_option(4317, "Port for OTLP/gRPC.", min=0, max=65535)
    tls_cert: Path | None = _declare_option(None, "Certificate chain (PEM) for both ports.", exists=True)
    tls_key: Path | None = _declare_option(None, "Its private key (PEM).", exists=True)
    allowed_host: list[str] = _declare_option([], "A further host name under which the server is reached.")
    public_url: str | None = _declare_option(None, "The public URL of the pages, for links and sign-in.")

    policy: Path | None = _declare_option(None, "Policy file (YAML). Changes are reloaded while running.")
    prices: Path | None = _declare_option(None, "Prices file (YAML). Changes reprice history.")
    thread_attribute: list[str] = _declare_option([], "A custom attribute that names the thread.")
    user_attribute: list[str] = _declare_option([], "A custom attribute that names the user.")

    seal_key: Path | None = _declare_option(None, "Ed25519 key that signs seals. Generated at first start if absent.")
    seal_copy: list[str] = _declare_option([], "A directory or URL that gets a copy of each seal.")
    accept_lost: list[str] = _declare_option(
        [], "Start although this is permanently lost: digest-key, seal-key or database."
    )
    retain_content_days: float | None = _declare_option(None, "Erase content after this many days.", min=0)
    retain_records_days: float | None = _declare_option(None, "Remove whole records after this many days.", min=0)
    confirm_date: str | None = _declare_option(
        None, "Today in UTC, as YYYY-MM-DD: retention then trusts the system clock."
    )

    oidc_issuer: str | None = _declare_option(None, "Accept bearer tokens from this OpenID Connect issuer.")
    oidc_audience: str | None = _declare_option(None, "The audience that tokens must name.")
    oidc_client_id: str | None = _declare_option(None, "Client id for signing in to the pages.")
    oidc_client_secret: str | None = _declare_option(None, "Its secret, if the client has one.")
    oidc_roles_claim: str = _declare_option("roles", "The claim that lists a person's roles.")
    oidc_tenant_claim: str | None = _declare_option(None, "The claim that names a person's tenant.")

    webhook_url: str | None = _declare_option(None, "Post findings and proposals here.")
    webhook_secret: str | None = _declare_option(None, "Secret that signs each webhook.")
    webhook_grace: float = _declare_option(30.0, "Seconds that a finding waits for late records.", min=0)
    forward_url: str | None = _declare_option(None, "Forward redacted, enriched records to this OTLP/HTTP endpoint.")
    forward_header: list[str] = _declare_option([], "A header for that endpoint, as name=value.")

    coordinator_url: str | None = _declare_option(None, "Run as a receiver of the coordinator at this URL.")
    coordinator_key: str | None = _declare_option(None, "API key for this receiver's requests to the coordinator.")
    digest_key_file: Path | None = _declare_option(
        None, "The coordinator's digest.key, which all receivers share.", exists=True
    )

    def resolve_seal_copies(self) -> list[str]:
        return [
            destination if "://" in destination else str(Path(destination).expanduser().resolve())
            for destination in self.seal_copy
        ]

    def serialize_persisted_fields(self) -> bytes:
        """Return the content of `SETTINGS_FILE`."""
        paths = {name: str(path.resolve()) for name in _PERSISTED_PATH_FIELDS if (path := getattr(self, name))}
        values = (
            {name: getattr(self, name) for name in _PERSISTED_FIELDS}
            | paths
            | {"seal_copy": self.resolve_seal_copies()}
        )
        return json.dumps(values).encode()

    @classmethod
    def from_data_directory(cls, data_directory: Path, environment: Mapping[str, str] | None = None) -> Self:
        """Return the settings that the last server saved in `data_directory`, or else those in `environment`.

        THREADLEDGER_CLICKHOUSE_URL overrides a saved URL.
        """
        path, names = data_directory / SETTINGS_FILE, (*_PERSISTED_FIELDS, *_PERSISTED_PATH_FIELDS)
        values = json.loads(path.read_bytes()) if path.exists() else {}
        for name in ["clickhouse_url"] if values else names:
            if text := (environment or {}).get(f"THREADLEDGER_{name.upper()}"):
                values[name] = text.split() if getattr(cls(), name) == [] else text
        values |= {name: Path(values[name]) for name in _PERSISTED_PATH_FIELDS if name in values}
        return cls(data_dir=data_directory, **values)
