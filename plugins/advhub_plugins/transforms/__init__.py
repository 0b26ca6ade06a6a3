"""Image transforms from each family of Athena (Meng et al., arXiv 2001.00308). Each is a defense."""

from advhub import Entry, hookimpl

# By module: the name and the summary. The factory of `bit-depth` is `create_bit_depth`.
_TRANSFORMS = {
    "geometric": [
        ("rotate", "Turn about the centre"),
        ("shift", "Move sideways or down"),
        ("flip", "Mirror"),
        ("stretch", "Scale width and height"),
        ("distort", "Bend rows or columns into waves"),
        ("swirl", "Twist about the centre"),
    ],
    "filters": [
        ("gaussian-blur", "Blur"),
        ("median", "The median of each window; also called spatial smoothing"),
        ("rank", "Any rank in each window, such as its minimum or maximum"),
        ("morphology", "Erode, dilate, open, close, or their difference"),
        ("edges", "The Sobel gradient's magnitude"),
        ("standardise", "Give each image the same mean and contrast"),
        ("noise", "Add Gaussian, speckle, or salt-and-pepper noise"),
    ],
    "compression": [
        ("bit-depth", "Round each colour to fewer bits; also called feature squeezing"),
        ("quantise", "Reduce each image to a few colours"),
        ("jpeg", "Compress as JPEG"),
        ("png", "Save as PNG, which rounds to 8 bits"),
    ],
    "skimage_transforms": [
        ("denoise", "Total variation, wavelets or non-local means"),
        ("entropy", "The entropy of each neighbourhood"),
        ("cartoon", "Flat colours with dark outlines"),
        ("radon", "Rebuild from projections, as in tomography"),
        ("segment", "Replace each superpixel by its mean colour"),
    ],
}


_FEATURE_SQUEEZERS = ("bit-depth", "median")


@hookimpl
def advhub_defenses() -> list[Entry]:
    """List the transforms."""
    return [
        Entry(
            name,
            f"{__name__}.{module}:create_{name.replace('-', '_')}",
            summary,
            "Xu, Evans and Qi, NDSS 2018" if name in _FEATURE_SQUEEZERS else "Meng et al., arXiv 2001.00308",
            requires=("skimage", "pywt") if module == "skimage_transforms" else (),
            extra="transforms",
        )
        for module, transforms in _TRANSFORMS.items()
        for name, summary in transforms
    ]
