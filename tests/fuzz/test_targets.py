import pytest

from tests.fuzz.targets import TARGETS, attempt


@pytest.mark.parametrize("name", TARGETS)
def test_forged_input_is_refused_or_works(name, tmp_path):
    accepted = [attempt(name, f"0 {number}", tmp_path / "input") for number in range(1, 101)]
    assert 0 < sum(accepted) < len(accepted)
