"""The text form of components."""

from hypothesis import given
from hypothesis import strategies as st

from advhub.component_spec import format_spec, parse_spec

VALUES = st.integers() | st.text() | st.booleans() | st.floats(-9, 9)


@given(st.dictionaries(st.sampled_from(["a", "b_c"]), VALUES))
def test_parse_spec_inverts_format_spec(parameters):
    assert parse_spec(format_spec("mi-fgsm", parameters)) == ("mi-fgsm", parameters)
