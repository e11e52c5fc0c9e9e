"""What tests share lives in support modules, so that any test file can be changed or deleted by itself."""

import ast
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
TEST_FILES = {path.stem for path in TESTS.rglob("test_*.py")}


def imported_test_files(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
    return {word for name in names for word in name.split(".")} & TEST_FILES


def test_nothing_imports_a_test_file():
    found = {str(path.relative_to(TESTS)): imported_test_files(path.read_text()) for path in TESTS.rglob("*.py")}
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import tests.test_support_modules",
        "from tests import test_support_modules",
        "from tests.test_support_modules import TESTS",
        "def helper():\n    from .test_support_modules import TESTS",
    ],
)
def test_every_form_of_import_is_seen(source):
    assert imported_test_files(source) == {"test_support_modules"}
