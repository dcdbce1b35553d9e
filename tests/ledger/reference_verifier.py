"""A reference verifier that follows docs/evidence-format.md and imports nothing from threadledger.

python reference_verifier.py FILE PUBLIC_KEY
"""

import json
import struct
import sys
import zipfile
from base64 import b64decode
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey


class VerificationError(Exception):
    pass


def require(condition, reason):
    if not condition:
        raise VerificationError(reason)


def is_signed(note, key):
    name, key_id, data = key.split("+", 2)
    text, _, signatures = note.rpartition("\n\n")
    for line in signatures.splitlines():
        _, signer, signature = line.split(" ")
        if signer == name and b64decode(signature)[:4].hex() == key_id:
            try:
                public_key = Ed25519PublicKey.from_public_bytes(b64decode(data)[1:])
                public_key.verify(b64decode(signature)[4:], f"{text}\n".encode())
            except InvalidSignature:
                return False
            return True
    return False


def pack_attributes(attributes):
    return b"".join(
        b"\xff" + key.encode() + b"\xfe" + (type_code + value).encode() for key, type_code, value in attributes
    )


def compute_part_digest(part):
    if part is None:
        return bytes(32)
    if "erased" in part:
        return bytes.fromhex(part["erased"])
    require(len(part["salt"]) == 32, "a salt has 16 bytes")
    return sha256(bytes.fromhex(part["salt"]) + pack_attributes(part["attributes"])).digest()


def encode_with_length(text):
    return struct.pack(">I", len(text.encode())) + text.encode()


def compute_leaf_hash(record):
    return sha256(
        struct.pack(">BBBQq", 0, 1, record["kind"], int(record["seq"]), int(record["received"]))
        + bytes.fromhex(record["span_id"] + record["parent_span_id"])
        + struct.pack(
            ">QQiiI", int(record["start"]), int(record["end"]), record["span_kind"], record["status"], record["flags"]
        )
        + bytes.fromhex(record["trace_id"])
        + sha256(
            b"".join(encode_with_length(record[name]) for name in ("log_id", "tenant", "redaction", "source"))
        ).digest()
        + compute_part_digest(record["content"])
        + compute_part_digest(record["personal"])
        + encode_with_length(record["name"])
        + pack_attributes(record["envelope"])
    ).digest()


def is_included(record, seal):
    origin, size, root = seal.split("\n")[:3]
    index, last_index, node_hash = int(record["seq"]), int(size) - 1, compute_leaf_hash(record)
    if origin != f"threadledger/{record['log_id']}" or index > last_index:
        return False
    for sibling in map(b64decode, record["proof"]):
        if last_index == 0:
            return False
        if index % 2 or index == last_index:
            node_hash = sha256(b"\x01" + sibling + node_hash).digest()
            while index % 2 == 0 and index > 0:
                index, last_index = index // 2, last_index // 2
        else:
            node_hash = sha256(b"\x01" + node_hash + sibling).digest()
        index, last_index = index // 2, last_index // 2
    return last_index == 0 and node_hash == b64decode(root)


def parse_envelope(record):
    return {key: json.loads(value) if type_code in "ij" else value for key, type_code, value in record["envelope"]}


def is_covered_by(deletion, record, part):
    attributes = parse_envelope(deletion)
    ranges = attributes["records"].get(record["log_id"], [])
    if part in attributes["removes"] and any(first <= int(record["seq"]) < end for first, end in ranges):
        return True
    start_ns = int(record["start"]) or int(record["end"])
    before_ns = attributes.get("before", 0) if record["kind"] != 3 else 0
    return deletion["tenant"] == record["tenant"] and (
        record["span_id"] in attributes.get("spans", {}).get(record["trace_id"], [])
        or (
            before_ns > 0
            and start_ns <= before_ns
            and attributes["thread_id"] == parse_envelope(record).get("gen_ai.conversation.id")
        )
    )


def verify_file(file, key):
    """Return the thread id, or raise VerificationError."""
    with zipfile.ZipFile(file) as archive:
        names, members = archive.namelist(), {name: archive.read(name) for name in archive.namelist()}
    statement = json.loads(members["statement.json"])
    require(statement["format"] == "threadledger evidence 1", "format")

    trusted_keys = {key}
    for note in statement["handovers"]:
        title, old_key, new_key = note.split("\n")[:3]
        if title == "threadledger key handover" and old_key in trusted_keys and is_signed(note, old_key):
            trusted_keys.add(new_key)

    export = statement["record"]
    require(any(is_signed(statement["seal"], trusted_key) for trusted_key in trusted_keys), "key")
    require(is_included(export, statement["seal"]), "statement")
    require((export["kind"], export["name"]) == (3, "threadledger.evidence"), "statement")

    files = parse_envelope(export)["files"]
    require(sorted(names) == sorted([*files, "statement.json"]), "members")
    for name, expected in files.items():
        require(sha256(members[name]).hexdigest() == expected, name)

    seals = json.loads(members["seals.json"])
    require(all(is_signed(seal["note"], seal["public_key"]) for seal in seals), "seals")
    records = [json.loads(line) for line in members["records.jsonl"].splitlines()]
    deletions = [
        record
        for record in records
        if record["kind"] == 3 and record["name"] in ("threadledger.erasure", "threadledger.expiry")
    ]
    for record in records:
        require(any(is_included(record, seal["note"]) for seal in seals), "proof")
        for part in ("content", "personal"):
            if "erased" in (record[part] or {}):
                require(
                    any(is_covered_by(deletion, record, part) for deletion in deletions),
                    "erased without a deletion record",
                )
    return parse_envelope(export)["thread_id"]


if __name__ == "__main__":
    print("intact:", verify_file(*sys.argv[1:]))
