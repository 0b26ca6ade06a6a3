"""The columns of the results, and the formats that they are exported in."""

from advhub import Entry, hookimpl

_STANDARD_METRICS = {
    "transfer-rate": "Successes among the images that the target got right, with a 95% interval",
    "clean-accuracy": "Share right when clean",
    "robust-accuracy": "Share right both when clean and when attacked",
    "matching-rate": "Share classified as the attack's target class",
    "top-5": "Accuracy and matching rate among the five best classes",
    "rmsd": "Mean root-mean-square change, on the 0–255 scale",
    "linf": "Largest change of a pixel",
    "l2": "Mean Euclidean distance",
    "detection": "For detectors: detection rate, false alarms, ROC AUC, and detected or correct",
}
_MINIMAL_RMSD_CITATION = "Liu, Chen, Liu and Song, ICLR 2017"


@hookimpl
def advhub_metrics() -> list[Entry]:
    """Return the bundled metrics."""
    standard_entries = [
        Entry(name, f"{__name__}.standard:create_{name.replace('-', '_')}_metric", summary)
        for name, summary in _STANDARD_METRICS.items()
    ]
    summary = "Least distortion along the source's gradient that fools source and target"
    factory = f"{__name__}.minimal_rmsd:MinimalRmsd"
    return [*standard_entries, Entry("minimal-rmsd", factory, summary, _MINIMAL_RMSD_CITATION)]


@hookimpl
def advhub_diagnostics() -> list[Entry]:
    """Return the plot of the minimal RMSD."""
    summary = "The distribution of the least distortion that transfers"
    factory = f"{__name__}.minimal_rmsd_plot:MinimalRmsdDistribution"
    return [Entry("minimal-rmsd", factory, summary, _MINIMAL_RMSD_CITATION)]


@hookimpl
def advhub_exporters() -> list[Entry]:
    """Return the bundled export formats."""
    return [
        Entry("markdown", "advhub.report.export:export_markdown", "The tables, as Markdown"),
        Entry("latex", "advhub.report.export:export_latex", "The tables, as LaTeX"),
        Entry("json", "advhub.report.export:export_json", "The findings, comparisons and results, as JSON"),
        Entry("csv", "advhub.report.export:export_csv", "The per-image records"),
        Entry(
            "notebook", "advhub.report.html:render_summary", "The findings and tables, as an HTML fragment"
        ),
    ]
