"""The hooks that a plugin may implement. Each is optional, and its docstring is its reference.

A plugin is a module that is named in the `advhub` entry-point group. It should import no framework: its
entries name their factories as text, and a factory is imported only when it is used. A factory's keyword
arguments are the component's parameters. They are validated against their annotations, and
`advhub list KIND NAME` shows them with the factory's docstring.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from advhub.results.run import Run

hookspec = pluggy.HookspecMarker("advhub")
hookimpl = pluggy.HookimplMarker("advhub")


@dataclass(frozen=True)
class Entry:
    """A component that users choose by name.

    Attributes:
        name: The name on the command line and in settings.
        factory: The callable that builds it, as `module:attribute`.
        summary: One line for `advhub list`.
        citation: The publication that defines it.
        requires: The top-level modules that the factory needs.
        extra: The extra of the plugin's distribution that installs them.
        wraps: The top-level modules whose objects the factory accepts.
        suffixes: For model loaders: the suffixes of the files that it loads without a `NAME:` prefix.
        export: For model loaders: a function from a `Model` to the library's model, as `module:attribute`.
        variant: If set, the attribute in `factory` is called with this value, and returns the factory.
        unusable: If set, the reason why it cannot work. It is listed with that reason.
        exempt: The checks of `advhub check` that do not apply, each with the reason.
        trial: Parameters for `advhub check`, such as `steps=2`.
    """

    name: str
    factory: str
    summary: str = ""
    citation: str = ""
    requires: tuple[str, ...] = ()
    extra: str = ""
    wraps: tuple[str, ...] = ()
    suffixes: tuple[str, ...] = ()
    export: str = ""
    variant: str = ""
    unusable: str = ""
    exempt: tuple[tuple[str, str], ...] = ()
    trial: str = ""


@dataclass(frozen=True)
class Progress:
    """The progress of one stage of a run.

    Attributes:
        stage: The stage's title, such as `Attacking`.
        done: The number of images that are finished.
        total: The number of images in the stage.
        reused: The part of `done` that was read from the output directory.
        finished: True in the last event of each stage, also after an error.
        show: False if the user turned the display off.
    """

    stage: str
    done: int
    total: int
    reused: int
    finished: bool
    show: bool


@hookspec
def advhub_models() -> Iterable[Entry]:
    """Offer model loaders, which users select with `--model LABEL=NAME:SOURCE`.

    Returns:
        Entries whose `factory(source, device, **parameters)` returns an `advhub.models.Network`, or the
        result of `advhub.load_model`. `source` is the text after `NAME:`, or an object from a module in the
        entry's `wraps`. `device` is a `torch.device`.
    """
    return ()


@hookspec
def advhub_attacks() -> Iterable[Entry]:
    """Offer attacks, which users select with `--attack NAME`.

    Returns:
        Entries whose `factory(**parameters)` returns one of two things. An `advhub.attacks.Attack`
        implements `perturb_inputs(problem, context)`, and is run through `generate(problem, context)`.
        A function `f(model, x, y, *, eps, norm, targeted, seed)` returns NCHW images in [0, 1], and `y`
        holds the target classes when `targeted`. A run validates and scores the images itself.
    """
    return ()


@hookspec
def advhub_norms() -> Iterable[Entry]:
    """Offer threat models, which users select with `--norm NAME`.

    Returns:
        Entries whose factory is a subclass of `advhub.threats.ThreatModel`, with `norm` equal to the entry's
        name. It is called with `eps`, which is a number for pixels in [0, 1] or `None`.
    """
    return ()


@hookspec
def advhub_defenses() -> Iterable[Entry]:
    """Offer defenses, which users select with `--defense NAME`.

    Returns:
        Entries whose `factory(**parameters)` returns a function or module from NCHW images in [0, 1] to such
        images, or an `advhub.defenses.Guard`, which wraps the model.
    """
    return ()


@hookspec
def advhub_recipes() -> Iterable[Entry]:
    """Offer training methods, which users select with `advhub train --method NAME`.

    Returns:
        Entries whose `factory(**parameters)` returns an `advhub.recipes.Recipe`. It is written in torch, and
        serves every framework that has a trainer.
    """
    return ()


@hookspec
def advhub_trainers() -> Iterable[Entry]:
    """Offer a framework's weight update. The entry's name is the `framework` of that plugin's `Network`.

    Returns:
        Entries whose `factory(network, shared_model)` returns an `advhub.recipes.Trainer`. With
        `shared_model=None`, it trains a copy of `network`. Otherwise that is the user's object, which
        `network` calls and the user's own loop updates.
    """
    return ()


@hookspec
def advhub_metrics() -> Iterable[Entry]:
    """Offer columns of the results, which users select with `--metric NAME`.

    Returns:
        Entries whose `factory(**parameters)` returns a function from `advhub.metrics.Records` to a mapping
        from column names to numbers, or an `advhub.metrics.Measured` if it must query the models.
    """
    return ()


@hookspec
def advhub_diagnostics() -> Iterable[Entry]:
    """Offer diagnostics, which users run with `advhub diagnose NAME`.

    Returns:
        Entries whose `factory(**parameters)` returns a function from an `advhub.diagnostics.Subject` to an
        `advhub.diagnostics.Diagnosis`.
    """
    return ()


@hookspec
def advhub_datasets() -> Iterable[Entry]:
    """Offer data readers, which users select with `--data NAME:SOURCE`.

    Returns:
        Entries whose `factory(source, labels)` returns an `advhub.data.Dataset`. `source` is the text after
        `NAME:`, or an object from a module in the entry's `wraps`. `labels` is that setting, or `None`.
    """
    return ()


@hookspec
def advhub_executors() -> Iterable[Entry]:
    """Offer executors, which users select with `--executor NAME`.

    Returns:
        Entries whose `factory(**parameters)` returns `f(work, tasks)`, which yields `work(task)` for each
        task, in any order. `work`, the tasks and the results can be serialized with cloudpickle.
    """
    return ()


@hookspec
def advhub_exporters() -> Iterable[Entry]:
    """Offer text formats, which users select with `advhub report --format NAME` or `run.export(NAME)`.

    Returns:
        Entries whose `factory(run)` returns the text for an `advhub.Run`.
    """
    return ()


@hookspec
def advhub_progress(event: Progress) -> None:
    """Receive a run's progress, between chunks and never inside a gradient loop.

    Args:
        event: The current counts of one stage.
    """


@hookspec
def advhub_run_finished(run: "Run") -> None:
    """Receive a run once its tables and its report are stored. An exception becomes a warning.

    It is also called for a run with errors, and for one that was reused whole. It is not called for an
    estimate, or for a shard that is not the last to finish.

    Args:
        run: The run, which must not be modified. The URLs in its manifest have no credentials. Without the
            setting `out`, its `output_directory` is `None`.
    """
