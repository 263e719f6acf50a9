import pytest

from bitpress.kv import attention, reduction, scatter, scores, step


@pytest.fixture(autouse=True)
def fresh_plans():
    """A plan holds the back end that it was made for."""
    yield
    for module in (attention, reduction, scatter, scores, step):
        module._plan.cache_clear()
    step._plan_rollback.cache_clear()
