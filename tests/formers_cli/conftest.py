import pytest


@pytest.fixture
def child_imports():
    """The command's own imports would take each child two seconds."""
    return "command"
