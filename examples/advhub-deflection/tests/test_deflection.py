import pytest

from advhub.testing import checks


@pytest.mark.parametrize("check", checks("deflection"), ids=str)
def test_it_conforms(check):
    check()
