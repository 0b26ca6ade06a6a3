"""`advhub transfer`."""

from advhub.cli.experiment_command import create_experiment_command

run_transfer_test = create_experiment_command(
    "transfer",
    """Measure how adversarial images transfer between models.

    Images are crafted on each --source, and scored on every model. Needs --model (usually several), --data
    and --eps. The default attack is auto-transfer.
    """,
)
