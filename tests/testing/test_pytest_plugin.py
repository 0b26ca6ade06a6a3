"""The `robustness` fixture."""

ROBUSTNESS_TESTS = """
import toy_models

net = toy_models.make_cnn()
x = toy_models.make_images(16)
data = x, toy_models.predict_labels(net, x)

def test_passes(robustness):
    robustness.assert_robust({"a": net}, data, eps=0.001, at_least=0.5)

def test_fails(robustness):
    robustness.assert_transfer({"a": net, "b": net}, data, sources="a", attacks="bim", eps=0.3, at_most=0.2)
"""
IMPORT_TEST = """
import sys

def test_imports():
    assert "advhub" in sys.modules
    assert not {"torch", "pandas", "pydantic"} & set(sys.modules)
"""


def test_fixture_failure_shows_rate_and_report_path(pytester):
    pytester.makepyfile(ROBUSTNESS_TESTS)
    result = pytester.runpytest_inprocess()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*fooled b on 16 of the 16*100% (95% interval 81-100%)*", "*Report: *report.html"]
    )


def test_unused_fixture_imports_no_framework(pytester):
    pytester.makepyfile(IMPORT_TEST)
    pytester.runpytest_subprocess().assert_outcomes(passed=1)
