"""Records are written and read in blocks, and equal what pandas writes and reads as a whole."""

import csv
import io
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import advhub
import toy_models
from advhub.report.comparison import build_comparisons
from advhub.report.regression_gate import compare_with_baseline
from advhub.results.csv_tables import encode_csv, read_csv
from advhub.results.record_table import RecordTable
from evaluation_helpers import run_transfer, skip_report
from results_helpers import STORED_RUNS, publish_run

IMAGE_NAMES = ["a,b", 'say "c"', "two\r\nlines", "=1+1", "'quoted", "", "NA", "007", "写真"]


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    """A run with awkward image names, whose records are read lazily and in many segments."""
    monkeypatch.setattr("advhub.results.run._MAX_EAGER_RECORD_COUNT", 0)
    monkeypatch.setattr("advhub.results.records_file._SEGMENT_BYTES", 100)
    run = advhub.open_run(STORED_RUNS / "format-3")
    names = dict(zip(run.records.image.unique(), IMAGE_NAMES, strict=False))
    run = replace(run, records=run.records.assign(image=run.records.image.map(names)))
    publish_run(tmp_path, run)
    return run


@given(st.lists(st.tuples(st.text(), st.floats(), st.integers(-9, 9), st.booleans()), min_size=1))
def test_encode_csv_is_read_back_by_the_standard_library(rows):
    content = encode_csv(pd.DataFrame(rows, columns=["image", "l2", "label", "success"]))
    header, *actual_rows = csv.reader(io.StringIO(content.decode(), newline=""))
    assert header == ["image", "l2", "label", "success"]
    for actual, (image, l2, label, success) in zip(actual_rows, rows, strict=True):
        assert not actual[0].lstrip().startswith(tuple("=+-@"))
        assert actual[0].removeprefix("'") == image
        np.testing.assert_equal(float(actual[1] or "nan") + 0.0, l2 + 0.0)
        assert not actual[1].isdecimal()
        assert actual[2:] == [str(label), str(success)]


def test_streamed_records_equal_the_whole_file(stored_run, tmp_path):
    run = advhub.open_run(tmp_path)
    pd.testing.assert_frame_equal(run.records, stored_run.records)
    pd.testing.assert_frame_equal(run.records, read_csv(tmp_path / "records.csv"))
    assert run.export("csv").encode() == (tmp_path / "records.csv").read_bytes()
    assert run.export("markdown") == stored_run.export("markdown")


def test_run_survives_pickling(stored_run):
    table = RecordTable(stored_run.record_table.blocks)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(table)).frame, stored_run.records)


def test_lazy_records_of_a_damaged_or_replaced_run_give_an_error(stored_run, tmp_path):
    damaged_run = advhub.open_run(tmp_path)
    replaced_run = advhub.open_run(tmp_path)
    path = tmp_path / "records.csv"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:2]))
    with pytest.raises(advhub.InputError, match="has 1 rows"):
        len(damaged_run.records)
    publish_run(tmp_path, replace(stored_run, records=stored_run.records.assign(prediction=0)))
    with pytest.raises(advhub.InputError, match="Another run has replaced"):
        len(replaced_run.records)


def test_memory_of_a_run_and_its_readers_does_not_grow_with_the_records(tmp_path, monkeypatch):
    skip_report(monkeypatch)
    monkeypatch.setattr("advhub.results.run._MAX_EAGER_RECORD_COUNT", 0)
    monkeypatch.setattr("advhub.results.records_file._SEGMENT_BYTES", 2**18)
    monkeypatch.setattr("advhub.evaluation.prepare.image_cache._MIN_CHUNK_SIZE", 2000)
    monkeypatch.delattr(RecordTable, "frame")
    network, x, y = toy_models.make_linear_problem(count=4000)
    models = dict.fromkeys("abc", advhub.load_model(network, device="cpu"))

    def measure_peak_bytes(case_count):
        directory = tmp_path / str(case_count)
        settings = {"attacks": "fgsm", "sources": "a", "eps": np.linspace(0.001, 0.01, case_count)}
        arrow_bytes = pa.total_allocated_bytes()
        tracemalloc.start()
        try:
            finished_run = run_transfer(models, (x, y), out=directory, keep_changes=False, **settings)
            run = advhub.open_run(directory)
            assert len(build_comparisons(run)) == case_count
            assert compare_with_baseline(run, finished_run, 0)[0]
            return tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - arrow_bytes
        finally:
            tracemalloc.stop()

    measure_peak_bytes(1)  # for the imports
    added_record_count = 12 * len(models) * len(x)
    assert measure_peak_bytes(16) - measure_peak_bytes(4) < 8 * added_record_count
