import numpy as np
import pytest
import torch

import advhub

SHAPE = (1, 2, 2)


def test_numpy_adapter_feeds_flat_rows_and_follows_refitting():
    neighbors = pytest.importorskip("sklearn.neighbors")
    x = torch.rand(12, *SHAPE, generator=torch.Generator().manual_seed(0))
    estimator = neighbors.KNeighborsClassifier(1, algorithm="brute")
    model = advhub.load_model(estimator.predict_proba, framework="numpy", input_range=(0, 1))
    fingerprints = []
    for labels in (np.arange(12) % 3, np.arange(12) // 4, np.arange(12) % 3):
        estimator.fit(x.flatten(1).numpy(), labels)
        assert model(x).argmax(1).tolist() == labels.tolist()
        fingerprints.append(model.compute_fingerprint(SHAPE))
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_numpy_adapter_rejects_labels_as_scores():
    model = advhub.load_model(lambda x: np.zeros(len(x), "int64"), framework="numpy", input_range=(0, 1))
    with pytest.raises(advhub.InputError, match="int64, not scores"):
        model(torch.rand(2, *SHAPE))


def test_onnx_fingerprint_covers_external_weights(tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    helper = onnx.helper
    graph = helper.make_graph(
        [
            helper.make_node("MatMul", ["x", "w"], ["scores"]),
            helper.make_node("ArgMax", ["scores"], ["label"]),
        ],
        "linear",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 4])],
        [
            helper.make_tensor_value_info("label", onnx.TensorProto.INT64, None),
            helper.make_tensor_value_info("scores", onnx.TensorProto.FLOAT, None),
        ],
        [onnx.numpy_helper.from_array(np.zeros((4, 3), "float32"), "w")],
    )
    program = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    path = tmp_path / "model.onnx"
    onnx.save(program, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    x = torch.rand(5, *SHAPE)
    fingerprints = set()
    for weight in torch.randn(2, 4, 3):
        (tmp_path / "weights.bin").write_bytes(weight.numpy().tobytes())
        model = advhub.load_model(path, input_range=(0, 1))
        torch.testing.assert_close(model(x), x.flatten(1) @ weight)
        fingerprints.add(model.compute_fingerprint(SHAPE))
    assert len(fingerprints - {None}) == 2
