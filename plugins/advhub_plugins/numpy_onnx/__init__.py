"""Models without gradients. They serve as targets, and for gradient-free attacks."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_models() -> list[Entry]:
    """Return the `numpy` and `onnx` loaders."""
    return [
        Entry(
            "numpy",
            f"{__name__}.adapter:from_function",
            "A predict function on arrays: numpy:FILE.py:FUNCTION, or from Python",
        ),
        Entry(
            "onnx",
            f"{__name__}.adapter:from_onnx",
            "An ONNX file: onnx:FILE",
            requires=("onnxruntime",),
            extra="onnx",
            suffixes=(".onnx",),
        ),
    ]
