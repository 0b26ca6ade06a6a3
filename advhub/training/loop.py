"""The epochs of a training: schedules, updates, validation and checkpoints."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from advhub.attacks import AttackProblem
from advhub.errors import InputError
from advhub.metrics import Array
from advhub.models import NetworkOutput
from advhub.progress import report_progress
from advhub.recipes import Recipe, TrainableClassifier
from advhub.runtime import expecting, get_current_context
from advhub.seeding import fork_seeded_rng
from advhub.threats import ThreatModel
from advhub.training.checkpoint import TrainingState
from advhub.training.config import TrainingConfig
from advhub.training.data import TrainingData
from advhub.training.processes import ProcessGroup
from advhub.training.validation import EpochRecord, has_overfitted_catastrophically, measure_accuracies

_CHECKPOINT_INTERVAL_SECONDS = 300  # within an epoch
_PEAK_PROGRESS = 0.25  # of the learning rate
_SGD_LEARNING_RATE = 0.1
_MAX_ADAM_LEARNING_RATE = 1e-2
_ADAM_LEARNING_RATE_SCALE = 3.0  # divided by the square root of the parameter count


def choose_learning_rate(config: TrainingConfig, parameter_count: int) -> float:
    """Return the peak learning rate of `config`. Adam's default falls as `parameter_count` rises."""
    if config.learning_rate:
        return config.learning_rate
    if config.optimizer == "sgd":
        return _SGD_LEARNING_RATE
    return min(_MAX_ADAM_LEARNING_RATE, _ADAM_LEARNING_RATE_SCALE / math.sqrt(parameter_count))


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingLoop:
    """Runs the remaining epochs of a training.

    Attributes:
        config: The settings.
        model: The trained model, with its optimizer.
        recipe: The training method.
        data: The images.
        threat_model: The permitted perturbations, at the full eps.
        processes: The processes that share each batch.
        state: The progress so far. It is modified.
        store_state: Writes a checkpoint of `state`. It is `None` without an output directory.
        report_epoch: Receives each new row of the learning curve.
    """

    config: TrainingConfig
    model: TrainableClassifier
    recipe: Recipe
    data: TrainingData
    threat_model: ThreatModel
    processes: ProcessGroup
    state: TrainingState
    store_state: Callable[[TrainingState], None] | None
    report_epoch: Callable[[EpochRecord], None]

    def run_epochs(self) -> None:
        """Train until the last epoch or `state.stop_reason`, and then load the best weights.

        Raises:
            InputError: The loss is not finite in the first epoch.
        """
        trainer = self.model.trainer
        if self.state.step:
            trainer.load_weights(self.state.weights)
            trainer.load_optimizer_state(self.state.optimizer_state)
        while len(self.state.records) < self.config.epochs and not self.state.stop_reason:
            loss = self._train_epoch()
            # Batch statistics differ between processes, so all continue with those of the first.
            weights, accuracies = self.processes.run_on_first(self._validate_weights)
            if self.processes.rank:
                trainer.load_weights(weights)
            self._record_epoch({"epoch": len(self.state.records) + 1, "loss": loss, **accuracies}, weights)
            self._write_checkpoint()
            self.report_epoch(self.state.records[-1])
        trainer.load_weights(self.state.best_weights)

    def _train_epoch(self) -> float:
        """Run the remaining updates of the current epoch, and return its mean loss."""
        config = self.config
        state = self.state
        epoch_index = len(state.records)
        batch_count = self.data.count_batches(config.batch_size, self.processes.count)
        batches = self.data.list_batches(batch_count, config.seed, epoch_index)
        finished_count = state.step - epoch_index * batch_count
        peak_learning_rate = choose_learning_rate(config, self.model.trainer.count_parameters())
        checkpoint_time = time.monotonic()
        title = f"Epoch {epoch_index + 1} of {config.epochs}"
        shows_progress = config.progress and self.processes.rank == 0
        # One block for the epoch, so that the adapters inspect each model once, and not in every attack.
        with report_progress(title, len(self.data.training_indices), shows_progress) as reporter, expecting():
            if finished_count:
                reporter.advance(sum(map(len, batches[:finished_count])), reused=True)
            for indices in batches[finished_count:]:
                progress = (state.step + 0.5) / (config.epochs * batch_count)
                learning_rate = np.interp(progress, [0, _PEAK_PROGRESS, 1], [0, peak_learning_rate, 0])
                state.loss_sum += self._update_weights(indices, progress, float(learning_rate))
                state.step += 1
                reporter.advance(len(indices))
                if time.monotonic() - checkpoint_time > _CHECKPOINT_INTERVAL_SECONDS:
                    self._write_checkpoint()
                    checkpoint_time = time.monotonic()
        loss = self.processes.gather_values(state.loss_sum)[0] / batch_count
        state.loss_sum = 0.0
        return loss

    def _scale_threat_model(self, progress: float) -> ThreatModel:
        """Raise eps linearly during the warm-up, unless the budget is a count, as under L0."""
        eps = self.threat_model.eps
        if not eps or progress >= self.config.warmup or self.threat_model.order < 1:
            return self.threat_model
        return self.threat_model.with_eps(eps * progress / self.config.warmup)

    def _update_weights(self, indices: Array, progress: float, learning_rate: float) -> float:
        rank = self.processes.rank
        own_indices = indices[rank :: self.processes.count]
        x, y = self.data.read_batch(own_indices)
        with fork_seeded_rng("train", self.config.seed, self.state.step, rank) as seed:
            problem = AttackProblem.from_inputs(
                self.model, x, y, self._scale_threat_model(progress), sample_ids=own_indices
            )
            context = replace(get_current_context(), seed=seed)
            inputs, loss_function = self.model.prepare_batch(self.recipe, problem, context, progress)
            # The processes' gradients are averaged, but their shares of the batch may differ by one image.
            weight = len(own_indices) * self.processes.count / len(indices)

            def compute_weighted_loss(output: NetworkOutput) -> Tensor:
                return weight * loss_function(output)

            return self.model.trainer.update_weights(inputs, compute_weighted_loss, learning_rate) / weight

    def _validate_weights(self) -> tuple[dict[str, Tensor], EpochRecord]:
        with fork_seeded_rng("validate", self.config.seed) as seed:
            accuracies = measure_accuracies(self.model, self.recipe, self.data, self.threat_model, seed)
        return self.model.trainer.get_weights(), accuracies

    def _record_epoch(self, record: EpochRecord, weights: dict[str, Tensor]) -> None:
        state = self.state
        state.records.append(record)
        epoch = len(state.records)
        if not math.isfinite(record["loss"]):
            learning_rate = choose_learning_rate(self.config, self.model.trainer.count_parameters())
            state.stop_reason = (
                f"The loss was {record['loss']} in epoch {epoch}. Lower learning_rate={learning_rate:.2g}, "
                "and check the model's input_range."
            )
            if not state.best_epoch:
                raise InputError(state.stop_reason)
            return
        accuracies = [row.get("selection_accuracy", 0) for row in state.records]
        if accuracies[-1] >= max(accuracies):
            state.best_epoch = epoch
            state.best_weights = weights
        validation_count = len(self.data.validation_indices)
        is_checked = self.recipe.resists_white_box and validation_count > 0
        if is_checked and has_overfitted_catastrophically(state.records, validation_count):
            state.stop_reason = (
                f"Catastrophic overfitting in epoch {epoch}: accuracy under PGD fell from "
                f"{max(accuracies):.1%} to {record['pgd_accuracy']:.1%}, while {record['fgsm_accuracy']:.1%} "
                "withstand FGSM. Train with more steps, as in method='pgd-at(steps=10)'."
            )

    def _write_checkpoint(self) -> None:
        if self.store_state and self.processes.rank == 0:
            self.state.weights = self.model.trainer.get_weights()
            self.state.optimizer_state = self.model.trainer.get_optimizer_state()
            self.store_state(self.state)
