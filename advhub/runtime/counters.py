"""Counters of forward and backward passes."""

from dataclasses import dataclass


@dataclass(eq=False)
class PassCounter:
    """Counts passes. One pass is one network on one image, at any image size.

    Attributes:
        parent: The enclosing counter, which also receives every increment.
        forward_count: Forward passes so far, including those followed by a backward pass.
        backward_count: Backward passes so far.
    """

    parent: "PassCounter | None" = None
    forward_count: int = 0
    backward_count: int = 0

    def add_passes(self, forward_count: int = 0, backward_count: int = 0) -> None:
        """Increment this counter and its ancestors.

        Args:
            forward_count: Forward passes to add.
            backward_count: Backward passes to add.
        """
        self.forward_count += forward_count
        self.backward_count += backward_count
        if self.parent:
            self.parent.add_passes(forward_count, backward_count)
