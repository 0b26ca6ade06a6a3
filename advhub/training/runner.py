"""Executes a training, from its settings to the saved model and its audit."""

import sys
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from advhub.api import run_and_write_report
from advhub.data import open_data
from advhub.errors import InputError, prefix_errors
from advhub.evaluation.config.experiment_config import ExperimentConfig
from advhub.evaluation.prepare.inputs import read_example_images
from advhub.evaluation.prepare.model_pool import load_models
from advhub.evaluation.prepare.oom_retry import OomRetryPolicy
from advhub.evaluation.process_state import configure_torch_for_run
from advhub.evaluation.validator import compute_outputs
from advhub.models import Model, load_model
from advhub.recipes import OptimizerSettings, Recipe, TrainableClassifier, create_recipe
from advhub.results.diagnostic_files import write_diagnostic
from advhub.results.output_directory import OutputDirectory
from advhub.results.paths import write_atomic
from advhub.results.run import Run
from advhub.seeding import fork_seeded_rng
from advhub.state_digest import compute_state_digest
from advhub.threats import create_threat_model
from advhub.training import learning_curve
from advhub.training.checkpoint import TrainingState, read_checkpoint, write_checkpoint
from advhub.training.config import TrainingConfig
from advhub.training.data import MAX_AUDIT_COUNT, AuditDataset, TrainingData, prepare_training_data
from advhub.training.loop import TrainingLoop
from advhub.training.processes import ProcessGroup, join_process_group
from advhub.training.validation import EpochRecord, resists_one_step_only

_RESUMED_SETTINGS = (
    *("eps", "norm", "epochs", "batch_size", "optimizer"),
    *("learning_rate", "weight_decay", "warmup", "seed"),
)
_COPY_TOLERANCE = 1e-2  # relative to the largest logit
_FINAL_MAX_VOTES = 1000  # of the certification that follows a training for smoothing
_FINAL_RADII = (0.0, 0.5, 1.0)  # in units of sigma


class TrainingWarning(UserWarning):
    """A training stopped early, or its result is less robust than it appears."""


@dataclass(frozen=True, eq=False)
class TrainingResult:
    """The outcome of `execute_training`.

    Attributes:
        model: The framework's model, with the best weights.
        model_path: Its file, or `None` without an output directory.
        model_options: The options of `load_model` that it needs.
        summary: Which epoch was kept, as a sentence.
        warnings: Why the training stopped early, or why its result is doubtful.
        run: The audit or certification of the models `before` and `after`, if there was one.
        errors: Why `run` is missing or incomplete.
        is_first_process: False in the further processes of a distributed training, which have no `run`.
    """

    model: Any
    model_path: Path | None
    model_options: dict[str, Any]
    summary: str
    warnings: list[str]
    run: Run | None
    errors: list[str]
    is_first_process: bool


def train_model(model: Any, data: Any, **settings: Any) -> Any:
    """Train a copy of a model against attacks or noise, and keep the weights that validate best.

    Args:
        model: A PyTorch module, a Keras model, `LOADER:NAME`, a file, or a result of `load_model`. It is not
            changed.
        data: A directory, `(x, y)` arrays or a dataset. Validation and the audit use held-out images.
        **settings: The settings of docs/hardening.md, such as `method` (default `pgd-at`), `eps` (for pixels
            in [0, 1]), `norm` (default `linf`), `epochs` (default 10) and `seed` (default 0); parameters of
            the method, such as `sigma`; and the model's input format, such as `input_range`. With `out`, the
            model, its learning curve and an audit before and after are stored, and the same call resumes.

    Returns:
        The trained model in its own framework: a `torch.nn.Module` in evaluation mode, or a `keras.Model`.
        It takes the same inputs as the original, on the same device. A `TrainingWarning` reports
        catastrophic overfitting, or a failure of the audit.

    Raises:
        InputError: A setting, the model or the data is invalid, or `out` holds another training.
    """
    config = TrainingConfig.from_dict(settings | {"models": {"model": model}, "data": data})
    result = execute_training(config)
    if config.progress and result.is_first_process:
        from rich.console import Console

        from advhub.report.terminal import print_run

        if result.run:
            print_run(result.run, Console(stderr=True))
        print(result.summary, file=sys.stderr)
    for message in result.warnings + result.errors:
        warnings.warn(message, TrainingWarning, stacklevel=2)
    weight = next(model.parameters(), None) if isinstance(model, torch.nn.Module) else None
    return result.model if weight is None else result.model.to(weight.device)


def execute_training(config: TrainingConfig, command: str = "") -> TrainingResult:
    """Train, or resume from the checkpoint in the output directory.

    Args:
        config: The settings.
        command: The command line, for the manifest.

    Returns:
        The result. The audit is skipped if it would be neither stored nor shown.

    Raises:
        InputError: A setting, the model or the data is invalid, or `out` holds another training.
    """
    threat_model = create_threat_model(config.norm, config.eps)
    directory = OutputDirectory(config.out, config.data).path if config.out else None
    with join_process_group(config.device) as processes, configure_torch_for_run(None):
        is_first_process = processes.rank == 0
        shows_progress = config.progress and is_first_process
        with fork_seeded_rng("initialize", config.seed):  # a factory may draw its initial weights
            original, *sources = load_models(config.models, config.device, OomRetryPolicy(None)).values()
            parameters = config.parameters | ({"sources": sources} if sources else {})
            recipe = create_recipe(config.method, parameters, threat_model)
            model = TrainableClassifier.from_model(original)
        has_audit = bool(config.eps or recipe.smoothing_sigma) and config.audit_count != 0
        if has_audit and config.test_data is not None:
            with prefix_errors("test_data"):
                test_data = open_data(config.test_data, None, config.audit_count or MAX_AUDIT_COUNT)
            config = config.model_copy(update={"test_data": test_data})
        data = prepare_training_data(config, original, has_audit, processes.count, shows_progress)
        identity = _create_identity(config, parameters, model, data, processes)
        _prepare_optimizer(config, original, model, data, processes)
        state = processes.run_on_first(partial(_load_state, directory, identity, model.trainer.file_name))

        def report_epoch(record: EpochRecord) -> None:
            if directory and is_first_process:
                learning_curve.write_table(directory, state)
            if shows_progress:
                print(learning_curve.describe_epoch(record), file=sys.stderr)

        TrainingLoop(
            config=config,
            model=model,
            recipe=recipe,
            data=data,
            threat_model=threat_model,
            processes=processes,
            state=state,
            store_state=partial(write_checkpoint, directory) if directory else None,
            report_epoch=report_epoch,
        ).run_epochs()

    trained_model = model.trainer.export_model()
    model_options = model.config.model_dump(exclude_defaults=True)
    model_path = directory / model.trainer.file_name if directory else None
    summary = f"Kept the weights of epoch {state.best_epoch} of {len(state.records)}."
    messages = _list_warnings(recipe, state, data)
    run = None
    errors = []
    if directory and model_path and is_first_process:
        write_atomic(model_path, model.trainer.encode_model())
        learning_curve.write_table(directory, state)
        write_atomic(directory / learning_curve.FIGURE_FILE, learning_curve.render_figure(state))
    if has_audit and is_first_process and (directory or config.progress):
        models = {
            "before": original,
            "after": load_model(trained_model, device=model.device, **model_options),
        }
        try:
            run = run_and_write_report(_create_final_experiment(config, recipe, models, data), command)
            errors = run.errors
        except InputError as error:  # the caller must still receive the trained model
            errors = [f"The final evaluation failed: {error}"]
        if directory and run:
            _add_curve_to_report(directory, run, state, " ".join([summary, *messages]))
    return TrainingResult(
        trained_model, model_path, model_options, summary, messages, run, errors, is_first_process
    )


def _create_identity(
    config: TrainingConfig,
    parameters: dict[str, Any],
    model: TrainableClassifier,
    data: TrainingData,
    processes: ProcessGroup,
) -> dict[str, Any]:
    data_digest = data.compute_digest()
    if len(set(processes.gather_values(data_digest))) > 1:
        raise InputError("The processes have different data or seeds. Give each the whole dataset.")
    identity = {name: getattr(config, name) for name in _RESUMED_SETTINGS}
    if config.out:
        identity |= {
            "method digest": compute_state_digest(config.method, dict(sorted(parameters.items()))),
            "data digest": data_digest,
            "initial weights digest": compute_state_digest(model.trainer.get_weights()),
            "input format digest": compute_state_digest(model.config.model_dump()),
        }
    return identity | {"processes": processes.count}


def _prepare_optimizer(
    config: TrainingConfig,
    original: Model,
    model: TrainableClassifier,
    data: TrainingData,
    processes: ProcessGroup,
) -> None:
    """Check the copy against the original on real images, and create its optimizer."""
    x = read_example_images(data.images)
    with model.trainer.use_evaluation_mode():
        logits = compute_outputs(model, x)[0]
        example = model.convert_images(x)
    expected = compute_outputs(original, x)[0]
    tolerance = _COPY_TOLERANCE * float(expected.nan_to_num().abs().max())
    if not torch.allclose(logits, expected, 0, tolerance, equal_nan=True) and not original.is_random(x):
        raise InputError(
            f"The copy of the model differs from the original by {(logits - expected).abs().max():.3g} in "
            "its logits. Train the model in your own loop, with advhub.AdversarialLoss."
        )
    settings = OptimizerSettings(config.optimizer, config.weight_decay, is_distributed=processes.count > 1)
    model.trainer.create_optimizer(settings, example)


def _load_state(directory: Path | None, identity: dict[str, Any], model_file_name: str) -> TrainingState:
    if directory is None:
        return TrainingState(identity)
    state = read_checkpoint(directory, identity)
    if state is None:
        for name in (model_file_name, learning_curve.CURVE_FILE, learning_curve.FIGURE_FILE):
            if (directory / name).exists():
                raise InputError(
                    f"out={directory} contains {name}, but no checkpoint. Choose another directory."
                )
    return state or TrainingState(identity)


def _list_warnings(recipe: Recipe, state: TrainingState, data: TrainingData) -> list[str]:
    messages = [f"Training stopped early. {state.stop_reason}"] if state.stop_reason else []
    record = state.records[state.best_epoch - 1]
    validation_count = len(data.validation_indices)
    if recipe.resists_white_box and validation_count and resists_one_step_only(record, validation_count):
        messages.append(
            f"Probable catastrophic overfitting: with the kept weights, {record['fgsm_accuracy']:.1%} of the "
            f"validation images withstand FGSM, but only {record['pgd_accuracy']:.1%} withstand PGD. Train "
            "with more steps, as in method='pgd-at(steps=10)'."
        )
    return messages


def _create_final_experiment(
    config: TrainingConfig, recipe: Recipe, models: dict[str, Model], data: TrainingData
) -> ExperimentConfig:
    settings = {name: getattr(config, name) for name in ("size", "resize", "seed", "out", "progress")}
    settings |= {
        "models": models,
        "data": AuditDataset(data) if config.test_data is None else config.test_data,
        "limit": config.audit_count or MAX_AUDIT_COUNT,
        "check_accuracy": False,  # the original may be untrained
    }
    sigma = recipe.smoothing_sigma
    if sigma and not config.eps:
        radii = [sigma * factor for factor in _FINAL_RADII]
        settings |= {"kind": "certify", "sigma": sigma, "radii": radii, "max_votes": _FINAL_MAX_VOTES}
    else:
        settings |= {"kind": "audit", "eps": config.eps, "norm": config.norm}
    return ExperimentConfig.from_dict(settings)


def _add_curve_to_report(directory: Path, run: Run, state: TrainingState, summary: str) -> None:
    from advhub.report.html import write_report

    figure = (directory / learning_curve.FIGURE_FILE).read_bytes()
    write_diagnostic(directory, "Learning curve", summary, False, state.records, figure)
    write_report(run)
