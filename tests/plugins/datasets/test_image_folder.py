"""Class directories."""

import pytest
from PIL import Image

import advhub
from advhub.data import open_data
from dataset_helpers import list_label_options


def create_class_directories(root, class_names):
    for name in class_names:
        (root / str(name)).mkdir()
        Image.new("RGB", (4, 4)).save(root / str(name) / "a.JPG")


@pytest.mark.parametrize("class_names", [range(12), range(1, 13), range(1, 4)])
def test_numeric_directories_offer_the_labels_of_image_folder(tmp_path, class_names):
    torchvision = pytest.importorskip("torchvision")
    create_class_directories(tmp_path, class_names)
    options = list_label_options(open_data(tmp_path), len(class_names))
    assert options[0] == sorted(map(str, class_names))
    assert options[1] == torchvision.datasets.ImageFolder(tmp_path).targets
    assert [int(name) - class_names[0] for name in options[0]] in [list(map(int, row)) for row in options]


@pytest.mark.parametrize(
    ("class_names", "class_count", "expected"),
    [
        ([0, 1, 2], 3, [["0", "1", "2"]]),
        (["cat", "dog"], 2, [["cat", "dog"]]),
        (["01", "10"], 12, [["01", "10"]]),
        ([2, 10], 12, [["10", "2"], [2, 4]]),
    ],
)
def test_class_directories_offer_only_distinct_labelings(tmp_path, class_names, class_count, expected):
    create_class_directories(tmp_path, class_names)
    assert list_label_options(open_data(tmp_path), class_count) == expected


def test_class_directories_list_every_image_and_nothing_else(tmp_path):
    (tmp_path / "0").mkdir()
    for name in ("raw.DNG", ".DS_Store", "Thumbs.db", "notes.txt", "LICENSE"):
        (tmp_path / "0" / name).write_text("?")
    for name in ("b.j2k", "no_suffix", "c.png_large"):
        Image.new("L", (2, 2)).save(tmp_path / "0" / name, "PNG")
    assert open_data(tmp_path).names == ["0/b.j2k", "0/c.png_large", "0/no_suffix", "0/raw.DNG"]


def test_dangling_links_are_refused_by_name(tmp_path):
    create_class_directories(tmp_path, [0])
    (tmp_path / "0/b.png").symlink_to("unmounted")
    with pytest.raises(advhub.InputError, match="symbolic link to unmounted"):
        open_data(tmp_path).read(1)
    (tmp_path / "1").symlink_to("unmounted")
    with pytest.raises(advhub.InputError, match="1 is a symbolic link to unmounted"):
        open_data(tmp_path)
