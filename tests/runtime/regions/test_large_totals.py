"""A total over very many elements is met by moving each of them a little."""

import pytest

import dl2c


@pytest.mark.parametrize("bounds", ["", "z in [-1, 1], "])
def test_no_element_takes_up_the_rounding_of_the_others(bounds):
    text = f"find z[262144] where {bounds}1000 < sum(z), sum(z) < 1001"
    answer = dl2c.query(text, seed=0, timeout=20)
    assert answer.found and answer.values["z"].abs().max() < 10
