"""The `redaction:` section of a policy file."""

import hashlib
from typing import Annotated, Any, Literal, Self

import re2
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

# Increment this when a built-in detector changes: each record stores the version of the rules applied to it.
DETECTORS_REVISION = 4

CREDENTIAL = "credential"
PAYMENT_CARD = "payment_card"
CONTENT = "content"
BUILT_IN_CLASSES = (CREDENTIAL, PAYMENT_CARD, "email", "phone", "ip_address", "iban")

Action = Literal["ignore", "classify", "redact", "mask", "hash", "block"]


def compile_pattern(pattern: str | bytes) -> Any:
    """Compile a user's pattern with RE2, which never backtracks."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    return re2.compile(pattern, options)


def _validate_pattern(pattern: str) -> str:
    try:
        compiled = compile_pattern(pattern)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ValueError(f"not an RE2 pattern ({reason}); RE2 has no lookaround or backreferences") from None
    if compiled.search(""):
        raise ValueError("the pattern matches empty text, so it would match every value")
    return pattern


def _validate_key(key: str) -> str:
    if not any(map(str.isalpha, key)):
        raise ValueError("a key needs at least one letter")
    return key


Regex = Annotated[str, Field(max_length=1000), AfterValidator(_validate_pattern)]


class UserPattern(BaseModel):
    """A class of data that the user defines."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = Field(pattern=r"^[a-z][a-z0-9_]{0,39}$")
    pattern: Regex
    action: Action = "classify"


class RedactionRules(BaseModel):
    """What happens to each class of data before it is stored."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    keep_content: bool = True
    credential: Literal["redact", "hash", "block"] = "redact"
    payment_card: Action = "redact"
    email: Action = "classify"
    phone: Action = "classify"
    ip_address: Action = "classify"
    iban: Action = "classify"
    patterns: tuple[UserPattern, ...] = Field(default=(), max_length=64)
    secret_keys: tuple[Annotated[str, Field(max_length=80), AfterValidator(_validate_key)], ...] = Field(
        default=(), max_length=256
    )
    allow: tuple[Regex, ...] = Field(default=(), max_length=64)

    @model_validator(mode="after")
    def _check_unique_names(self) -> Self:
        used_names = {*BUILT_IN_CLASSES, CONTENT}
        for pattern in self.patterns:
            if pattern.name in used_names:
                raise ValueError(f"the class name {pattern.name!r} is already in use; each pattern needs a unique name")
            used_names.add(pattern.name)
        return self

    @property
    def actions(self) -> dict[str, Action]:
        """The action for each class, built-in or the user's."""
        built_in_actions = {name: getattr(self, name) for name in BUILT_IN_CLASSES}
        return built_in_actions | {pattern.name: pattern.action for pattern in self.patterns}

    @property
    def version(self) -> str:
        """A short name that changes exactly when these rules or the built-in detectors do."""
        digest = hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()
        return f"{DETECTORS_REVISION}-{digest[:10]}"
