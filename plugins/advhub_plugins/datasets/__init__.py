"""Readers for image directories, arrays, frameworks' datasets and benchmark files."""

from advhub import Entry, hookimpl


@hookimpl
def advhub_datasets() -> list[Entry]:
    """List the bundled data readers."""
    return [
        Entry("auto", f"{__name__}.auto:read_any_format", "The default: selects a reader from the source"),
        Entry(
            "folder",
            f"{__name__}.image_folder:read_image_directory",
            "Class directories, or a directory with a label table",
        ),
        Entry(
            "arrays", f"{__name__}.arrays:read_arrays", "(x, y[, targets]) in Python, or .npy and .npz files"
        ),
        Entry(
            "stream",
            f"{__name__}.iterable:read_iterable",
            "A torch dataset or loader, or a tf.data dataset, from Python",
            wraps=("torch", "tensorflow"),
        ),
        Entry(
            "huggingface",
            f"{__name__}.huggingface:read_huggingface",
            "A Hugging Face dataset, or the directory that it was saved to",
            requires=("datasets",),
            extra="datasets",
            wraps=("datasets",),
        ),
        Entry(
            "parquet",
            f"{__name__}.parquet:read_parquet",
            "Parquet files with encoded images and labels",
            requires=("pyarrow",),
            extra="datasets",
        ),
        Entry("idx", f"{__name__}.idx:read_idx", "MNIST's IDX files, plain or gzipped"),
        Entry("cifar", f"{__name__}.cifar:read_cifar", "A CIFAR batch, in the Python or the binary version"),
        Entry(
            "unlabeled",
            f"{__name__}.unlabeled:read_unlabeled_images",
            "Another tool's images for `advhub score`: a directory, .npy, .npz or .pt",
        ),
    ]
