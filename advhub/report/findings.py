"""The sentences that a report opens with."""

from collections.abc import Sequence
from dataclasses import replace

from advhub.report.comparison import Comparison
from advhub.report.comparison_tables import (
    count_decimals,
    format_difference_interval,
    format_points,
    format_title,
)
from advhub.report.estimates import Estimate
from advhub.report.formatting import format_interval, format_percent, list_findings
from advhub.report.methods import Method, group_items
from advhub.report.verdicts import read_verdict
from advhub.results.run import Run
from advhub.results.schema import NO_DEFENSE

_MAX_COMPARISON_FINDINGS = 3
_MAX_TRANSFER_FINDINGS = 3


def _rank_methods(comparison: Comparison) -> Comparison | None:
    """Return the methods without warnings, best first, on only the targets that all their means include."""
    methods = [
        method
        for method in comparison.methods
        if comparison.compute_mean(method) and not comparison.list_warnings(method)
    ]
    targets = [
        name for name in comparison.targets if all(name in comparison.select_cells(item) for item in methods)
    ]
    if not (methods and targets):
        return None
    methods = [replace(method, cells={name: method.cells[name] for name in targets}) for method in methods]
    methods.sort(key=lambda method: -sum(cell.estimate.value for cell in method.cells.values()))
    return replace(comparison, methods=methods)


def _describe_difference(difference: Estimate, comparison: Comparison) -> str:
    decimals = count_decimals(comparison)
    interval = format_difference_interval(difference, decimals)
    return f"{format_points(difference.value, decimals)} points (95% interval {interval})"


def _name_method(comparison: Comparison, method: Method) -> str:
    label = comparison.format_label(method)
    return "no defense" if comparison.dimension == "defense" and label == NO_DEFENSE else label


def describe_best_method(comparison: Comparison) -> str:
    """Return the finding of `comparison` as a sentence or two, or `""` if no method can be ranked."""
    ranking = _rank_methods(comparison)
    mean = ranking.compute_mean(ranking.methods[0]) if ranking else None
    if not (ranking and mean):
        return ""
    best = ranking.methods[0]
    targets = ranking.targets
    scope = f"on {targets[0]}" if len(targets) == 1 else f"on average over {len(targets)} targets"
    if comparison.is_white_box:
        scope += ", white-box"
    verb = "is highest, with" if ranking.methods[1:] else "has"
    if ranking.methods[1:] and any(map(comparison.list_warnings, comparison.methods)):
        verb = "is highest among the rows without a warning, with"
    sentence = (
        f"{format_title(comparison)}: {_name_method(comparison, best)} {verb} "
        f"{format_percent(mean.value, count_decimals(comparison))} {scope} "
        f"(95% interval {format_interval(*mean.compute_interval())}%)."
    )
    baseline = comparison.find_baseline(best)
    difference = comparison.compute_difference(best, baseline) if baseline else None
    if not (baseline and difference):
        return sentence
    points = _describe_difference(difference, comparison)
    return f"{sentence} That is {points} against {_name_method(comparison, baseline)}."


def describe_lead(comparison: Comparison) -> str:
    """Return whether the best method's lead in `comparison` exceeds the sampling error, or `""`."""
    ranking = _rank_methods(comparison)
    difference = ranking.compute_difference(*ranking.methods[:2]) if ranking and ranking.methods[1:] else None
    if not (ranking and difference):
        return ""
    best, second = (_name_method(comparison, method) for method in ranking.methods[:2])
    text = _describe_difference(difference, comparison)
    if difference.compute_difference_interval()[0] > 0:
        return f"The lead of {best} over the next best, {second}, is significant: {text}."
    return f"These images do not separate {best} from the next best, {second}: {text}."


def select_leading_comparisons(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Return the first of `comparisons` with several rows, for each dimension and threat."""
    groups = group_items(
        (comparison for comparison in comparisons if comparison.methods[1:]),
        lambda comparison: (comparison.dimension, comparison.methods[0].threat),
    )
    return [group[0] for group in groups[:_MAX_COMPARISON_FINDINGS]]


def list_opening_findings(run: Run, comparisons: Sequence[Comparison]) -> list[str]:
    """Return the best methods among the `comparisons` of `run`, and its most affected targets."""
    leading_comparisons = select_leading_comparisons(comparisons)
    has_seeds = "seed" in run.results
    if has_seeds and not leading_comparisons:
        leading_comparisons = list(comparisons[:1])
    findings = list(filter(None, map(describe_best_method, leading_comparisons)))
    if run.is_audit:
        return list_findings(run) + findings
    if has_seeds and findings:  # the most successful row is one seed's
        return findings
    return findings + list_findings(run)[:_MAX_TRANSFER_FINDINGS]


def describe_verdict(run: Run, comparisons: Sequence[Comparison]) -> str:
    """Return how far the findings of `run` and its `comparisons` can be trusted."""
    sentences = ["The run is incomplete."] if run.errors else []
    verdicts = [verdict.verdict for verdict in map(read_verdict, run.headline.itertuples()) if verdict]
    if verdicts:
        counts = ", ".join(f"{verdicts.count(name)} {name}" for name in dict.fromkeys(verdicts))
        sentences.append(f"Worst cases: {counts}.")
    sentences += filter(None, map(describe_lead, select_leading_comparisons(comparisons)[:1]))
    if run.is_certification:
        sentences.append("Each accuracy is a lower bound on the smoothed model's robustness.")
    elif run.is_audit:
        sentences.append("Each accuracy is an upper bound on robustness.")
    else:
        sentences.append("Each rate is a lower bound: a stronger attack may fool a model more often.")
    return " ".join(sentences)
