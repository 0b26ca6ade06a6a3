"""Assertions on a finished run. None passes on a run that is incomplete, unreliable or empty."""

import warnings
from typing import Any

from advhub.errors import InputError
from advhub.redaction import redact_credentials
from advhub.report.formatting import describe_audit_row, describe_transfer_row
from advhub.report.verdicts import read_verdict
from advhub.results.run import Run
from advhub.results.schema import NO_DEFENSE, REPORT_FILE

_ROUNDING_TOLERANCE = 1e-12


def assert_robust(run: Run, at_least: float) -> None:
    """Assert that each worst case of an audit has a minimum robust accuracy.

    A row with the verdict `unreliable` fails. From a row that is `not-converged`, the estimated breakable
    survivors are deducted first; if it still passes, a warning gives the verdict's reason.

    Args:
        run: An audit. If it has defenses, only the defended models count.
        at_least: The minimum, as a fraction.

    Raises:
        AssertionError: A row fails, or the run is incomplete.
        InputError: `run` is not an audit, or `at_least` is outside [0, 1].
    """
    __tracebackhide__ = True
    if not run.is_audit:
        raise InputError(f"assert_robust needs an audit, not a {run.kind} run, which overstates robustness.")
    _validate_arguments(run, "at_least", at_least)
    failures = []
    for row in _select_defended_rows(run.headline).itertuples():
        verdict = read_verdict(row)
        description = describe_audit_row(row)
        accuracy = row.robust_accuracy
        if verdict and not verdict.is_converged:
            description += f" {verdict.reason}"
            accuracy -= verdict.expected_loss
            if verdict.expected_loss:
                description += f" Without the estimated breakable survivors, the accuracy is {accuracy:.1%}."
        if (verdict and verdict.is_unreliable) or not accuracy >= at_least - _ROUNDING_TOLERANCE:
            failures.append(description)
        elif verdict and not verdict.is_converged:
            warnings.warn(description, stacklevel=2)
    _raise_on_failures(run, f"Robust accuracy is below {at_least:.1%}, or not shown to reach it.", failures)


def assert_transfer(run: Run, at_most: float) -> None:
    """Assert that no source fools a held-out model at more than a maximum rate.

    Args:
        run: A transfer test. If it has defenses, only the defended models count.
        at_most: The maximum, as a fraction.

    Raises:
        AssertionError: A rate is higher or has no eligible image, or the run is incomplete.
        InputError: No model is held out, or `at_most` is outside [0, 1].
    """
    __tracebackhide__ = True
    _validate_arguments(run, "at_most", at_most)
    rows = _select_defended_rows(run.results[~run.results.white_box])
    if rows.empty:
        raise InputError("No model is held out, so nothing can transfer. Pass sources= or another model.")
    failures = [describe_transfer_row(row) for row in rows.itertuples() if not row.rate <= at_most]
    _raise_on_failures(run, f"Transfer is above {at_most:.1%}.", failures)


def _select_defended_rows(rows: Any) -> Any:
    is_defended = rows.defense != NO_DEFENSE
    return rows[is_defended] if is_defended.any() else rows


def _validate_arguments(run: Run, bound_name: str, bound: float) -> None:
    __tracebackhide__ = True
    if not 0 <= bound <= 1:
        raise InputError(f"{bound_name} must be a fraction from 0 to 1, not {bound}.")
    errors = run.errors or (["It has no results."] if run.results.empty else [])
    _raise_on_failures(run, "The run is incomplete.", errors)


def _raise_on_failures(run: Run, headline: str, failures: list[str]) -> None:
    __tracebackhide__ = True
    if not failures:
        return
    lines = [headline, *failures]
    if run.output_directory:
        lines.append(redact_credentials(f"Report: {run.output_directory / REPORT_FILE}"))
    raise AssertionError("\n".join(lines))
