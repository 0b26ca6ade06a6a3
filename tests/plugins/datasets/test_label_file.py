"""Label tables as people and libraries write them."""

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import advhub
from advhub.data import open_data
from advhub_plugins.datasets.label_file import read_label_table
from dataset_helpers import list_label_options

ENCODERS = {
    "semicolons": lambda text: text.replace(",", ";").encode(),
    "excel unicode": lambda text: text.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "upper case": lambda text: text.upper().encode(),
    "title and empty rows": lambda text: ("Photo, été\n\n" + text.replace("\n", "\n,,\n\n")).encode("cp1252"),
    "spaces": lambda text: text.replace(",", " , ").encode(),
    "no suffix": lambda text: text.replace(".png", "").encode(),
}


def parse_rows(directory, text):
    (directory / "table.csv").write_text(text)
    return [row[1:] for row in read_label_table(directory / "table.csv").rows]


@pytest.mark.parametrize("style", ENCODERS)
def test_label_table_ignores_how_it_was_saved(photos, style):
    expected = open_data(photos)
    path = photos / "labels.csv"
    path.write_bytes(ENCODERS[style](path.read_text()))
    assert open_data(photos) == expected


@given(
    st.lists(st.sampled_from(["café", "crème", "Käse", "Müsli", "piña", "cat"]), min_size=1, max_size=5),
    st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
)
def test_label_table_decodes_short_files_exactly(tmp_path_factory, labels, encoding):
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    pd.DataFrame({"file": range(len(labels)), "label": labels}).to_csv(path, index=False, encoding=encoding)
    assert [row.label for row in read_label_table(path).rows] == labels


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("filename,label,targeted_label\na,1,2", "2"),
        ("ImageId,URL,x1,y1,TrueLabel,TargetClass,Title\na,http,0,1,1,2,Cat", "2"),
        ("Target Label;File Name;True Label\n2;a;1", "2"),
        (",image_path,class_id,target_class\n0,a,1,2", "2"),
        ("image_name,target,targeted_label\na,1,2", "2"),
        ("file,label,target_0,target_2\na,1,0,1", "2"),
        ("file,0,1,target\na,0,1,2", "2"),
        ("id,label,file\n7,1,a", ""),
        ("image_name,is_train,is_clean,target\na,1,1,1", ""),
        ("id,breed\na,1", ""),
        ("file,label,is_train,is_clean\na,1,0,1", ""),
    ],
)
def test_label_table_accepts_common_headers(tmp_path, text, target):
    assert parse_rows(tmp_path, text) == [("a", "1", target)]


def test_targeted_run_uses_the_targeted_label_column(photos, model):
    table = pd.read_csv(photos / "labels.csv").set_axis(["filename", "label", "targeted_label"], axis=1)
    table.to_csv(photos / "labels.csv", index=False)
    run = advhub.transfer({"a": model}, photos, targeted=True, attacks="fgsm", eps=0.1, progress=False)
    assert run.records.goal.tolist() == table.targeted_label.tolist()


@pytest.mark.parametrize("dtype", [int, float, bool])
@pytest.mark.parametrize("options", [{}, {"prefix": "", "prefix_sep": ""}, {"prefix": "target"}])
def test_label_table_inverts_pandas_get_dummies(tmp_path, dtype, options):
    table = pd.DataFrame({"image": list("abcd"), "note": "n", "label": ["y", "cat", "x", "cat"]})
    text = pd.get_dummies(table, columns=["label"], dtype=dtype, **options).to_csv()
    assert parse_rows(tmp_path, text) == list(zip(table.image, table.label, [""] * 4, strict=True))


@pytest.mark.filterwarnings("ignore:38 images")
def test_one_hot_columns_offer_names_and_positions(photos):
    (photos / "labels.csv").write_text("image,MEL,NV,BCC\np00,0,0,1\np01,1,0,0\n")
    assert list_label_options(open_data(photos), 3) == [["BCC", "MEL"], [2, 0]]
    assert list_label_options(open_data(photos), 1000) == [["BCC", "MEL"]]


@pytest.mark.filterwarnings("ignore:38 images")
def test_nips_2017_header_offers_labels_counted_from_one(photos):
    (photos / "labels.csv").write_text("ImageId,TrueLabel,TargetClass\np00,306,779\np01,884,378\n")
    labeling = open_data(photos).list_labelings(1000)[1]
    assert (labeling.labels, labeling.targets) == ([305, 883], [778, 377])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("p00.png,1\n", "no header"),
        ("file,label\n", "no rows"),
        ("file,label\np00.png,1\np00.png,2\n", "other classes on line 2"),
        ("file,label\ngone.png,1\n", "line 2: there is no image 'gone.png'"),
        ("file,label\n../labels.csv,1\n", "no image"),
        ("file,label\np00.png,\n", "no label"),
        ("file,label,label\np00.png,1,2\n", "more than one"),
        ("file,label\np00.png,tabby, cat\n", "more cells"),
        ("file,targeted_label\np00.png,1\n", "is named label"),
        ("file,cat,dog\np00.png,1,0\np01.png,1,1\n", "line 3 has a 1 in the columns"),
        ("file,cat,dog\np00,1,0\np01,0,1\np02,n/a,1\n", "line 4 has 'n/a' in the one-hot column 'cat'"),
        ("file,cat,dog\np00.png,0,0\n", "line 2: 'p00.png' has no label"),
    ],
)
def test_invalid_label_table_names_the_cause(photos, text, message):
    (photos / "labels.csv").write_text(text)
    with pytest.raises(advhub.InputError, match=message):
        open_data(photos)


def test_label_table_reads_one_excel_sheet(photos):
    expected = open_data(photos)
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Labels")
    for row in (["My photos"], [], ["File ", "LABEL", "Target"]):
        sheet.append(row)
    for name, label, target in zip(expected.names, expected.labels, expected.targets, strict=True):
        sheet.append([f"photos\\{name[:-4].upper()}", int(label), int(target)])
    workbook.save(photos / "labels.xlsx")
    (photos / "labels.csv").unlink()
    assert open_data(photos) == expected
    workbook.copy_worksheet(sheet)
    workbook.save(photos / "labels.xlsx")
    with pytest.raises(advhub.InputError, match="several sheets"):
        open_data(photos)


@pytest.mark.parametrize("label_format", ["one-hot", "counted from 1"])
def test_run_resolves_the_labels_of_a_table(photos, model, y, label_format):
    table = pd.read_csv(photos / "labels.csv")
    if label_format == "one-hot":
        table = pd.get_dummies(table.replace({"label": dict(enumerate("abcde"))}), columns=["label"])
    else:
        table = pd.DataFrame(
            {"ImageId": table.file, "TrueLabel": table.label + 1, "TargetClass": table.target + 1}
        )
    table.to_csv(photos / "labels.csv", index=False)
    run = advhub.transfer({"a": model}, photos, targeted=True, attacks="fgsm", eps=0.1, progress=False)
    assert run.records.label.tolist() == y.tolist()
    assert run.records.goal.tolist() == ((y + 1) % 5).tolist()
