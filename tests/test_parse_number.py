"""Numbers as users write them in settings."""

import pytest

from advhub import InputError
from advhub.component_spec import parse_number


@pytest.mark.parametrize(
    ("text", "expected"), [("8/255", 8 / 255), ("0.5 / 255", 0.5 / 255), ("1e-2", 0.01), (3, 3.0)]
)
def test_parse_number_reads_decimals_and_fractions(text, expected):
    assert parse_number(text) == expected


@pytest.mark.parametrize("text", ["", "8/", "1/0", "nan", "eight"])
def test_parse_number_names_invalid_text(text):
    with pytest.raises(InputError, match=repr(text)):
        parse_number(text)
