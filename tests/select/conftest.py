import pytest

from bitpress.select import indices, ops, plan


@pytest.fixture(autouse=True)
def fresh_plans():
    yield
    indices._plan.cache_clear()
    ops._plan.cache_clear()


@pytest.fixture
def split_early(monkeypatch):
    """Splits rows that are short enough for the interpreter."""
    monkeypatch.setattr(plan, "_LEAST_SPLIT_BYTES", 0)


@pytest.fixture
def fallbacks(triton_device, monkeypatch):
    """An entry for each row whose guess was wrong. Only the interpreter can tell."""
    if triton_device.type == "cuda":
        return None
    from bitpress.select import exact

    calls, real = [], exact.list_without_guess
    monkeypatch.setattr(exact, "list_without_guess", lambda *arguments: calls.append(1) or real(*arguments))
    return calls
