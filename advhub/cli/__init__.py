"""The `advhub` command. It imports a framework only when a subcommand needs one."""

import gc
import signal
from collections.abc import Callable
from typing import Annotated

import typer

from advhub.cli import (
    audit,
    blackbox,
    certify,
    check,
    compare,
    demo,
    diagnose,
    doctor,
    gate,
    list_components,
    new_plugin,
    report,
    run,
    score,
    status,
    train,
    transfer,
)
from advhub.cli.error_handling import handle_errors

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.run_demo,
    "transfer": transfer.run_transfer_test,
    "audit": audit.run_audit,
    "blackbox": blackbox.audit_blackbox,
    "score": score.score_images,
    "train": train.train_model,
    "certify": certify.certify_models,
    "run": run.run_experiment_file,
    "doctor": doctor.run_doctor,
    "diagnose": diagnose.run_diagnostics,
    "report": report.export_run,
    "compare": compare.print_comparison,
    "gate": gate.run_gate,
    "status": status.print_status,
    "list": list_components.list_components,
    "new-plugin": new_plugin.create_plugin,
    "check": check.check_component,
}

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for _name, _command in _COMMANDS.items():
    app.command(_name)(handle_errors(_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"advhub {version('advhub')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Test image classifiers under adversarial attack.

    Start with `advhub demo`. `advhub COMMAND --help` shows a command's options.

    Exit codes: 0 done or passed, 1 gate or check failed, 2 bad input, 3 run failed or incomplete.
    """


def main() -> None:
    """Run the command in `sys.argv`, and exit."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's signal acts like Ctrl-C
    # The frameworks create a million long-lived objects. Collecting garbage among them slows the start.
    gc.set_threshold(50_000)
    app(prog_name="advhub")
