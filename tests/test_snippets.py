import ast
from pathlib import Path

import pytest

from threadledger import snippets

FRAMEWORKS_DOC = (Path(__file__).parents[1] / "docs" / "frameworks.md").read_text()


@pytest.mark.parametrize("snippet", snippets.load_snippets(), ids=lambda snippet: snippet.name)
def test_docs_contain_each_snippet(snippet):
    assert all(text in FRAMEWORKS_DOC for text in (snippet.title, snippet.note, snippet.install, snippet.code))
    assert snippets.THREAD_ID in snippet.code
    if snippet.language == "python":
        ast.parse(snippet.code)
