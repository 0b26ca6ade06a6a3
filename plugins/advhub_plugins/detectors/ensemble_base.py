"""The member models that transform ensembles and detectors share."""

from dataclasses import dataclass
from typing import Annotated, Any, Self

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

import advhub
from advhub import InputError
from advhub.defenses import DefendedModel, Guard
from advhub.models import Model, ModelOutput, Size, align_class_order, find_shared_classes

# Mild enough for a classifier that was not trained on them.
_DEFAULT_TRANSFORMS = (
    "flip",
    "shift(right=0.05)",
    "rotate(degrees=8)",
    "stretch(width=1.1)",
    "median",
    "jpeg",
    "bit-depth",
)
OneOrMany = Annotated[
    tuple[Any, ...], BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,))
]
FalseAlarmRate = Annotated[float, Field(gt=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class EnsembleDefense(Guard):
    """Base class of the defenses that query several members.

    Args:
        transforms: Defenses, each of which becomes a member in front of the model. Default: seven mild
            transforms, or none if `members` is set.
        members: Other models, of any framework. Default: none.
        own: Whether the defended model itself is a member. Default: true.
    """

    transforms: OneOrMany | None = None
    members: OneOrMany = ()
    own: bool = True

    def create_members(self, model: Model) -> dict[str, Model]:
        """Build the members.

        Args:
            model: The defended model.

        Returns:
            The members by unique name. With `own`, the first is `model`.

        Raises:
            InputError: There are fewer than two members, or one cannot be built.
        """
        transforms = self.transforms
        if transforms is None:
            transforms = () if self.members else _DEFAULT_TRANSFORMS
        device = "cpu" if model.device.type == "cpu" else "auto"
        loaded_models = [advhub.load_model(source, device=device) for source in self.members]
        named_members = [("none", model)] if self.own else []
        for transform in transforms:
            name = transform if isinstance(transform, str) else "transform"
            named_members.append((name, advhub.defend(model, transform)))
        for member in align_class_order([model, *loaded_models])[1:]:
            named_members.append((getattr(member, "label", "member"), member))
        if len(named_members) < 2:
            raise InputError(
                f"An ensemble or a detector needs at least two members, not {len(named_members)}. Give more "
                "with transforms= or members=."
            )
        names = [name for name, _ in named_members]
        return {
            name if names.count(name) == 1 else f"{name} {index}": member
            for index, (name, member) in enumerate(named_members)
        }


class EnsembleDefendedModel(DefendedModel):
    """A defended model with members. It rejects an image that the model or any member rejects.

    Attributes:
        member_names: The name of each member.
        member_models: The members.
    """

    member_names: list[str]
    member_models: nn.ModuleList

    def attach_members(self, members: dict[str, Any]) -> Self:
        """Set the members.

        Args:
            members: The result of `EnsembleDefense.create_members`.

        Returns:
            This model.
        """
        self.member_names = list(members)
        self.member_models = nn.ModuleList(members.values())
        self.has_detector = self.has_detector or any(member.has_detector for member in members.values())
        return self

    def get_members(self) -> dict[str, Any]:
        """Return the members by name."""
        return dict(zip(self.member_names, self.member_models, strict=True))

    def _stack_logits(self, logits: list[Tensor]) -> Tensor:
        class_counts = {name: output.shape[1] for name, output in zip(self.member_names, logits, strict=True)}
        if len(set(class_counts.values())) > 1:
            find_shared_classes(class_counts, {})  # raises an error that lists them
        return torch.stack(logits)

    def compute_member_logits(self, x: Tensor, original_size: Size | None = None) -> Tensor:
        """Query all members.

        Args:
            x: NCHW images in [0, 1].
            original_size: See `Model.forward`.

        Returns:
            Logits of shape (members, images, classes).

        Raises:
            InputError: The members differ in their number of classes.
        """
        return self._stack_logits([member(x, original_size) for member in self.member_models])

    def screen_members(self, x: Tensor, original_size: Size | None) -> ModelOutput:
        """Query all members and their detectors.

        Args:
            x: NCHW images in [0, 1].
            original_size: See `Model.forward`.

        Returns:
            Logits of shape (members, images, classes), and the highest alarm for each image.
        """
        members = self.get_members().values()
        outputs = [member.screen(x, original_size) for member in members]
        # The constant -1 of a member without a detector would hide lower scores, and their gradient.
        alarms = [output[1] for member, output in zip(members, outputs, strict=True) if member.has_detector]
        if self.model.has_detector and self.member_models[0] is not self.model:
            alarms.append(self.model.screen(x, original_size)[1])
        alarm = torch.stack(alarms).amax(0) if alarms else outputs[0][1]
        return ModelOutput(self._stack_logits([output[0] for output in outputs]), alarm)

    def compute_inner_alarm(self, x: Tensor, original_size: Size | None) -> Tensor | None:
        """Compute the highest alarm of the model and the members; see `DefendedModel.compute_inner_alarm`."""
        if any(model.has_detector for model in (self.model, *self.get_members().values())):
            return self.screen_members(x, original_size).alarm
        return None

    def select_model_logits(self, member_logits: Tensor, x: Tensor, original_size: Size | None) -> Tensor:
        """Get the defended model's logits, without a second pass if it is a member.

        Args:
            member_logits: The result of `compute_member_logits` for `x`.
            x: NCHW images in [0, 1].
            original_size: See `Model.forward`.

        Returns:
            One row for each image.
        """
        return member_logits[0] if self.member_models[0] is self.model else self.model(x, original_size)

    def with_inner_model(self, model: Model) -> Self:
        """Return a copy in which `model` replaces the defended model, in the members too."""
        wrapper = super().with_inner_model(model)
        wrapper.member_models = nn.ModuleList(
            _replace_inner_model(member, self.model, model) for member in self.member_models
        )
        return wrapper


def _replace_inner_model(member: Any, old_model: Model, new_model: Model) -> Any:
    if member is old_model:
        return new_model
    if isinstance(member, DefendedModel):
        return member.with_inner_model(_replace_inner_model(member.model, old_model, new_model))
    return member
