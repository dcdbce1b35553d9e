"""Resolve the model names that clients, cloud providers and gateways use to entries of the genai-prices catalog."""

import difflib
import re
import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

MAX_NAME_LENGTH = 500

# Aliases that the catalog lacks, or maps to the model's vendor although a cloud provider bills the call.
_PROVIDER_ALIASES = {
    "azure": r"azure|^az\.",
    "aws": r"bedrock|^aws",
    "google": r"vertex|^gcp\.",
    "x-ai": r"^x[_.]?ai\b",
    "together": r"^together",
    "fireworks": r"^fireworks",
}
_SELF_HOSTED = re.compile(r"ollama|vllm|lm.?studio|llama.?cpp|llamafile|sglang|self.?hosted|^local|^tgi\b")
# Clients also report these names for any compatible API, so they do not identify the model's vendor.
_API_NAMES = {"openai", "anthropic", "google", "azure", "aws"}
_BEDROCK_ID = re.compile(r"([a-z-]+\.)?[a-z][a-z0-9]+\.[a-z]")
# ARNs, Vertex resource names, the Gemini API's `models/`, and Bedrock routes.
_RESOURCE_PATH = re.compile(r"^(arn:[^/]*/|(projects/.*/)?(publishers/[^/]*/)?models/|(converse|invoke|responses)/)")
_PREFIX = re.compile(r"(?!ft:)@?([^/:]+)[/:](.+)")
_VERSION_OR_END = r"($|[@:]|-v\d|-\d{4}|-latest)"  # `gpt-4o-mini` is not a qualified name of `gpt-4o`
_import_lock = threading.Lock()


@dataclass(frozen=True)
class CatalogEntry:
    """A model in the catalog. `note` describes any inference that was needed to resolve it."""

    provider: Provider
    model: ModelInfo
    note: str = ""


def load_providers() -> list[Provider]:
    """Return the providers of the catalog. The import is slow, so it is deferred until first use."""
    with _import_lock:
        from genai_prices import data

    return data.providers


@lru_cache(maxsize=4096)
def find_provider(name: str) -> Provider | None:
    from genai_prices.data_snapshot import find_provider_by_id

    catalog_providers = load_providers()
    ids = {provider.id for provider in catalog_providers}
    if name not in ids:
        name = next((id_ for id_, pattern in _PROVIDER_ALIASES.items() if re.search(pattern, name)), name)
    return find_provider_by_id(catalog_providers, name) or find_provider_by_id(
        catalog_providers, re.split(r"[._]", name)[0]
    )


def suggest_provider(name: str) -> str | None:
    """Return the catalog provider of which the unknown `name` is a likely misspelling."""
    if not name or find_provider(name) or _SELF_HOSTED.search(name):
        return None
    candidates = [
        *(provider.id for provider in load_providers()),
        "aws.bedrock",
        "bedrock",
        "gcp.vertex_ai",
        "vertex_ai",
    ]
    return next(iter(difflib.get_close_matches(name, candidates, 1, 0.8)), None)


def resolve_model(provider: str, model: str, request_model: str = "") -> CatalogEntry | None:
    """Resolve the response `model`. Use `request_model` if `model` is unknown or is a short form of it."""
    if model and re.search(rf"[./:]{re.escape(model)}{_VERSION_OR_END}", request_model):
        if _SELF_HOSTED.search(request_model.partition(model)[0]):
            return None
        return _resolve_name(provider, request_model) or _resolve_name(provider, model)
    if entry := _resolve_name(provider, model):
        return entry
    entry = _resolve_name(provider, request_model)
    return entry and CatalogEntry(entry.provider, entry.model, "the requested model" if model else entry.note)


@lru_cache(maxsize=4096)
def _resolve_name(provider_name: str, name: str, depth: int = 0) -> CatalogEntry | None:
    if not name or len(name) > MAX_NAME_LENGTH or depth > 4 or _SELF_HOSTED.search(provider_name):
        return None
    name = _RESOURCE_PATH.sub("", name)
    provider = find_provider(provider_name)
    direct_match = _find_provider_model(provider, name)
    is_billing_provider = provider is not None and provider.id not in _API_NAMES
    if direct_match and (is_billing_provider or "/" in direct_match.model.id):
        return direct_match

    prefix_match = _PREFIX.fullmatch(name)
    prefix, unprefixed_name = prefix_match.groups() if prefix_match else ("", "")
    if is_billing_provider:
        return _find_provider_model(provider, unprefixed_name) if find_provider(prefix) is provider else None
    if _BEDROCK_ID.match(name) and (entry := _find_provider_model(find_provider("aws"), name)):
        return entry
    if _SELF_HOSTED.search(prefix):
        return None
    if prefix and find_provider(prefix) and (entry := _resolve_name(prefix, unprefixed_name, depth + 1)):
        return entry
    if direct_match:
        return direct_match
    # Strip a gateway prefix, such as `litellm_proxy/` or `@my-key/`, but not the `owner/` of an open model.
    if (name.startswith("@") or re.search("litellm|gateway|proxy", prefix)) and (
        entry := _resolve_name(provider_name, unprefixed_name, depth + 1)
    ):
        return entry
    vendors = (vendor for vendor in load_providers() if vendor.model_match and vendor.model_match.is_match(name))
    entry = (
        _find_provider_model(next(vendors, None), name)
        if not prefix or name.startswith(("@cf/", "accounts/"))
        else None
    )
    return entry and CatalogEntry(entry.provider, entry.model, "provider inferred from the model's name")


def _find_provider_model(provider: Provider | None, name: str) -> CatalogEntry | None:
    model = provider.find_model(name, all_providers=load_providers()) if provider and name else None
    return CatalogEntry(provider, model) if provider and model else None
