import pytest

from bitpress.select import launch, ops, plan


@pytest.fixture(autouse=True)
def fresh_plans():
    yield
    launch.prepare.cache_clear()
    ops._plan.cache_clear()


@pytest.fixture
def split_early(monkeypatch):
    """Splits rows that are short enough for the interpreter."""
    monkeypatch.setattr(plan, "_LEAST_SPLIT_BYTES", 0)
