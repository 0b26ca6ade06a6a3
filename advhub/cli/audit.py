"""`advhub audit`."""

from advhub.cli.experiment_command import create_experiment_command

run_audit = create_experiment_command(
    "audit",
    """Measure robust accuracy under adaptive white-box attack.

    Each model is attacked without a defense, and with each --defense. Needs --model, --data and --eps. The
    default attack is auto-whitebox.
    """,
)
