import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("tensorflow")

import advhub
import toy_models
from advhub.models import call_foreign, expecting
from advhub_plugins.tensorflow.runtime import resolve_device, tf
from advhub_plugins.tensorflow.vjp import EagerVjp, GraphVjp, _SuspendedGraphCall
from toy_models import compute_gradient, compute_relative_error

CPU = torch.device("cpu")


def wait_for_suspended_calls():
    gc.collect()
    for call in list(_SuspendedGraphCall.active_calls.values()):
        call.thread.join(30)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("channel_count", [1, 3, 6])
def test_conv_gradients_equal_those_of_tensorflow(padding, channel_count):
    tf.random.set_seed(0)
    geometries = [(1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (3, 2), (7, 2), (4, 4), (2, 3), (5, 3)]
    for kernel_size, stride in geometries:
        filters = tf.random.normal((kernel_size, kernel_size, channel_count, 5))

        def convolve_images(inputs, filters=filters, stride=stride):
            return [tf.nn.conv2d(inputs[0], filters, stride, padding)]

        graph_backend = GraphVjp(convolve_images, [(None, None, None, channel_count)], CPU)
        for size in [(12, 16), (13, 10), (11, 7)]:
            x = torch.rand(2, *size, channel_count)
            actual, expected = (
                compute_gradient(lambda x, backend=backend: call_foreign(backend, x)[0].sin(), x)
                for backend in (graph_backend, EagerVjp(convolve_images, CPU))
            )
            assert compute_relative_error(actual, expected) < 1e-4, (kernel_size, stride, size)


def test_graph_supports_many_suspended_calls_and_a_second_backward_pass(net, keras_classifier, x):
    def compute_loss(model, images):
        return sum(model(images * (1 - index / 50)).square().sum() for index in range(20))

    leaf = x[:2].clone().requires_grad_()
    with expecting():
        loss = compute_loss(keras_classifier, leaf)
    assert len(_SuspendedGraphCall.active_calls) >= 19
    expected = compute_gradient(lambda images: compute_loss(net, images), x[:2])
    for _ in range(2):
        (actual,) = torch.autograd.grad(loss, leaf, retain_graph=True)
        assert compute_relative_error(actual, expected) < 1e-3


def test_suspended_call_ends_without_a_backward_pass(keras_classifier, x):
    with expecting():
        logits = keras_classifier(x.clone().requires_grad_())
    assert _SuspendedGraphCall.active_calls
    del logits
    wait_for_suspended_calls()
    assert not _SuspendedGraphCall.active_calls


def test_attack_leaves_no_suspended_call_in_memory(keras_classifier, x, y):
    advhub.attack("bim")(keras_classifier, x, y, eps=0.1)
    wait_for_suspended_calls()
    gc.collect()
    assert not [item for item in gc.get_objects() if type(item) is _SuspendedGraphCall]


def test_error_inside_the_graph_is_raised():
    def reject_large_batches(inputs):
        tf.debugging.assert_less(tf.shape(inputs[0])[0], 3, message="too many")
        return [inputs[0] * 2]

    backend = GraphVjp(reject_large_batches, [(None,)], CPU)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too many"):
        call_foreign(backend, torch.ones(3, requires_grad=True))


def test_single_thread_and_interrupt_do_not_hang():
    code = """
import advhub, os, toy_models
os.environ.update(TF_NUM_INTEROP_THREADS="1", TF_NUM_INTRAOP_THREADS="1")
model = advhub.load_model(toy_models.make_keras_equivalent(toy_models.make_cnn()), input_range=(0, 255))
x = toy_models.make_images(2).requires_grad_()
with advhub.models.expecting():
    sum(model(x).sum() for _ in range(4)).backward()
    suspended_logits = model(x)
print("finished", flush=True)
raise KeyboardInterrupt
"""
    tests_directory = Path(toy_models.__file__).parent
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=tests_directory, capture_output=True, text=True, timeout=180
    )
    assert process.stdout == "finished\n"
    assert process.stderr.startswith("Traceback")  # no start-up log precedes it


@pytest.mark.parametrize(
    ("visible_count", "logical_count", "expected"),
    [(2, 2, "cuda:1"), (1, 1, "cpu"), (1, 2, "cpu"), (2, 4, "cpu")],
)
def test_resolve_device_requires_identical_gpu_numbering(monkeypatch, visible_count, logical_count, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: range(2))
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: range(visible_count))
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda _: range(logical_count))
    assert resolve_device(torch.device("cuda:1")) == torch.device(expected)
