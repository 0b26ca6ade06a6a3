"""How labels map to class indices, and how the classes of models are compared."""

import pytest
import torch

import advhub
from advhub.models import ClassIndex, class_names, find_shared_classes
from toy_models import PrePostProcessed


def test_class_index_matches_synonyms_wordnet_ids_and_indices():
    assert ClassIndex(11).indices(["1", "10", "2"]) == [1, 10, 2]
    classes = ClassIndex(3, [["tench, Tinca tinca, n01440764", "crane", "crane, bird"]])
    assert classes.indices(["N01440764", "tinca_tinca", "bird", "2"]) == [0, 0, 2, 2]
    with pytest.raises(advhub.InputError, match="did you mean 'tench'"):
        classes.indices(["tensh"])


def test_class_index_reads_indices_as_spreadsheets_write_them():
    assert ClassIndex(1001).indices(["807", "807.0", "807,00", "8.07E+02", "\uff18\uff10\uff17"]) == [807] * 5
    for ambiguous_label in ("1.000", "2.5", "2.55e1"):
        with pytest.raises(advhub.InputError, match="not a class name"):
            ClassIndex(1001).indices([ambiguous_label])


def test_class_index_suggests_names_for_a_bounded_number_of_labels(monkeypatch):
    """Each suggestion scans all names, so one for every label would take quadratic time."""
    scanned_labels = []
    monkeypatch.setattr(class_names, "get_close_matches", lambda name, *_, **__: scanned_labels.append(name))
    names = [f"class {index}" for index in range(2000)]
    with pytest.raises(advhub.InputError) as error:
        ClassIndex(2000, [names]).indices([f"x{name}" for name in names])
    assert len(scanned_labels) <= 5
    assert len(str(error.value).splitlines()) < 25


@pytest.mark.parametrize(("count", "other_name"), [(3, "crane bird"), (200, "heron")])
def test_different_class_name_is_refused(count, other_name):
    shared = [f"class {index}" for index in range(count - 1)]
    with pytest.raises(advhub.InputError, match=f"'crane' in a but '{other_name}' in b"):
        find_shared_classes({"a": count, "b": count}, {"a": [*shared, "crane"], "b": [*shared, other_name]})


def test_shared_synonym_does_not_hide_another_order():
    assert class_names.find_class_permutation(["cat, pet", "dog, pet"], ["pet, dog", "pet, cat"]) == [1, 0]


def test_classes_are_aligned_by_name_or_by_class_map(net, x, y, tmp_path):
    names = list("abcde")
    order = [2, 0, 4, 1, 3]
    (tmp_path / "names.txt").write_text(
        "\r\n".join(names[index].upper() for index in order) + "\r\n\r\n", "utf-8-sig"
    )
    with_background = PrePostProcessed(net, after=lambda z: torch.nn.functional.pad(z, (1, 0), value=-9))
    models = {
        "original": advhub.load_model(net, classes=names),
        "shuffled": advhub.load_model(
            PrePostProcessed(net, after=lambda z: z[:, order]), classes=tmp_path / "names.txt"
        ),
        "background": advhub.load_model(with_background, class_map="1:6"),
        "bgr": advhub.load_model(PrePostProcessed(net, before=lambda x: x.flip(1)), channel_order="BGR"),
    }
    run = advhub.transfer(
        models, (x, [names[label] for label in y]), attacks="fgsm", eps=0.03, progress=False
    )
    assert set(run.results.clean_accuracy) == {1}
    assert run.results.successes.nunique() == 1
    with pytest.raises(advhub.InputError, match="class_map='1:6'"):
        advhub.transfer({"a": net, "b": with_background}, (x, y), eps=0.1)
