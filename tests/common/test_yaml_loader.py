from decimal import Decimal

import pytest
from pydantic import BaseModel, ConfigDict

from threadledger.common import yaml_loader
from threadledger.errors import BadInput


class Item(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str
    price: Decimal = Decimal(0)


class File(BaseModel):
    items: list[Item] = []


TEXT = "items:\n  - &first {name: no, price: 0.10}\n  - <<: *first\n    name: Küche\n"
ALIAS_BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(25)
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_and_newlines_are_normalized(tmp_path, encoding, newline):
    (path := tmp_path / "f.yaml").write_bytes((TEXT + "\n\n").replace("\n", newline).encode(encoding))
    assert yaml_loader.read_text(path) == TEXT


def test_field_type_decides_scalar_type():
    items = yaml_loader.load_model(TEXT, File).items
    assert [(item.name, str(item.price)) for item in items] == [("no", "0.10"), ("Küche", "0.10")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("items:\n  - name: a\n    prise: 1", "line 3: items[1].prise: unknown key; did you mean `price`?"),
        ("items:\n  - name: a\n  - price: 1", "line 3: items[2]: `name` is required"),
        ("items:\n  - name: a\n    price: 1,5", "line 3: items[1].price: should be a valid decimal (found `1,5`)"),
        ("items: []\n\nitems: []", "line 3: `items` is already set on line 1"),
        ("items:\n\t- name: a", "indent with spaces"),
        ("items: !!python/object/apply:os.getcwd []", "line 1: tags such as"),
        ("items: *", "put quotes around"),
        ("items: &a [*a]", "line 1: *a names no earlier anchor"),
        ("items: []\n---\nitems: []", "line 3: a second document"),
        ("items:\n  - name: a\x00", "line 2: control characters"),
        ("- a", "line 1: the file: should be a set of `key: value` lines"),
        pytest.param(ALIAS_BOMB, "too large once aliases are expanded", id="aliases"),
        pytest.param("[" * 40 + "]" * 40, "nested more than 32", id="depth"),
        pytest.param("[" * 100_000, "line 1: ", id="extreme depth"),
        pytest.param("#" * 2_000_000, "larger than 1 MiB", id="size"),
    ],
)
def test_error_names_line(text, message):
    with pytest.raises(BadInput) as error:
        yaml_loader.load_model(text, File)
    assert message in str(error.value)


def test_unsupported_encoding_is_reported():
    with pytest.raises(BadInput, match=r"line 4: .* save the file as UTF-8"):
        yaml_loader.decode_text(TEXT.encode("cp1252"))
