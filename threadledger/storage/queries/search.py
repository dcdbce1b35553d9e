"""SQL expressions that search the text and attributes of stored records. For other query modules only."""

from threadledger.errors import BadInput
from threadledger.records.packing import PERSONAL_RESOURCE

MAX_TEXT_LENGTH = 200


def build_thread_predicate(record_predicate: str) -> str:
    """Return a predicate on `thread_id`: a record of the thread matches. The query must bind the parameter `tenant`."""
    scope = "tenant = {tenant:String}"
    matches = f"(log_id, seq) IN (SELECT log_id, seq FROM records WHERE {scope} AND {record_predicate})"
    subqueries = (f"SELECT thread_id FROM {table} FINAL WHERE {scope} AND {matches}" for table in ("spans", "events"))
    return f"thread_id IN ({' UNION ALL '.join(subqueries)})"


def build_text_predicate(pattern_parameter: str, part: str = "content") -> str:
    """Return a predicate on `records`: a value in `part` matches the bound pattern. Keys are not searched."""
    pattern, value = f"{{{pattern_parameter}:String}}", "substring(entry, position(entry, '\\xFE') + 2)"
    return (
        f"match({part}, {pattern}) AND arrayExists(entry -> match({value}, {pattern}), splitByString('\\xFF', {part}))"
    )


def build_attribute_predicate(key_parameter: str, value_parameter: str) -> str:
    """Return a predicate on `records`: the record or its resource has the bound key with the bound value."""
    return f"ifNull({build_attribute_expression(key_parameter)} = {{{value_parameter}:String}}, false)"


def build_attribute_expression(key_parameter: str) -> str:
    """Return an expression on `records`: the text of the bound attribute, else that of the resource, else null."""
    key = f"{{{key_parameter}:String}}"
    candidates = [
        *(_build_field_expression(part, key) for part in ("envelope", "personal", "content")),
        f"JSONExtract(source, 'resource', {key}, 'Nullable(String)')",
        f"JSONExtract({_build_field_expression('personal', repr(PERSONAL_RESOURCE))}, {key}, 'Nullable(String)')",
    ]
    return f"coalesce({', '.join(candidates)})"


def _build_field_expression(part: str, key: str) -> str:
    """Return an expression for the text of the field `key` in the packed column `part`, or null."""
    offset = f"position({part}, concat('\\xFF', {key}, '\\xFE'))"
    return f"if({offset} = 0, NULL, substringIndex(substring({part}, {offset} + length({key}) + 3), '\\xFF', 1))"


def build_text_pattern(text: str) -> str:
    """Return a case-insensitive regular expression for `text`, verbatim or JSON-escaped any number of times."""
    if len(text) > MAX_TEXT_LENGTH:
        raise BadInput(f"The text to search for has {len(text)} characters; the limit is {MAX_TEXT_LENGTH}.")
    whitespace = r"(?:\s|\x{a0}|\\+[nrt]|\\+u00a0)+"
    return "(?i)" + whitespace.join("".join(map(_build_character_pattern, word)) for word in text.split())


def _build_character_pattern(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    variants = [rf"\\*\x{{{ord(character):x}}}" if character in '"/\\' else rf"\x{{{ord(character):x}}}"]
    for cased in sorted({character, character.lower(), character.upper()}):
        encoded = cased.encode("utf-16-be", "replace")
        variants.append("".join(rf"\\+u{encoded[index : index + 2].hex()}" for index in range(0, len(encoded), 2)))
    return f"(?:{'|'.join(variants)})"
