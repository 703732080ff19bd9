import collections
import io
import pickle
import zipfile

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

from reid_jax import UserError, devices
from reid_jax.models import convolution
from reid_jax.models.backbone import Architecture, Backbone
from reid_jax.models.norm import BatchNorm
from reid_jax.models.pretrained import import_trunk
from reid_jax.models.siamese import SIZE, SiameseNetwork
from reid_jax.models.torch_file import read_state_dict

rng = np.random.default_rng(0)


def with_gradients(function, *inputs):
    output, backward = jax.vjp(function, *inputs)
    return output, *backward(jnp.cos(jnp.arange(output.size)).reshape(output.shape))


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding"),
    [
        ((8, 4, 40), 3, 1, 1),  # Winograd, in tiles of 4.
        ((6, 2, 5), 3, 1, 1),  # In tiles of 2.
        ((7, 5, 40), 3, 1, 1),
        ((8, 4, 40), 3, 2, 1),
        ((7, 5, 40), 1, 2, 0),
        ((16, 16, 3), 7, 2, 3),  # Runs of 4 outputs.
        ((8, 10, 25), 5, 1, 0),  # Runs of 3.
        ((35, 31, 3), 11, 4, 2),
        ((28, 14, 3), 14, 14, 0),
    ],
)
def test_cpu_convolutions_and_their_gradients_equal_xlas(shape, size, stride, padding, monkeypatch):
    x = rng.normal(size=(2, *shape)).astype("f4")
    kernel = (rng.normal(size=(size, size, shape[-1], 6)) / size / 4).astype("f4")

    def compute():
        def convolve(x, kernel):
            return convolution.Conv(6, size, stride, padding).apply(
                {"params": {"kernel": kernel}}, x
            )

        return jax.jit(lambda *inputs: with_gradients(convolve, *inputs))(x, kernel)

    ours = compute()
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    for actual, expected in zip(ours, compute()):
        np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize(("size", "padding"), [(2, 0), (3, 0), (3, 1)])
@pytest.mark.parametrize("shape", [(8, 6), (7, 5)])
def test_pooling_equals_flaxs(size, padding, shape):
    x = rng.standard_normal((2, *shape, 3), np.float32)
    expected = nn.max_pool(x, (size, size), (2, 2), [(padding, 1)] * 2)
    np.testing.assert_array_equal(convolution.max_pool(x, size, (padding, 1)), expected)


@pytest.mark.parametrize("shape", [(2, 8, 4, 5), (1, 7, 3, 16), (3, 1, 1, 2)])
def test_the_cpu_depthwise_convolution_and_its_gradients_equal_flaxs(shape):
    x, kernel = (rng.normal(size=each).astype("f4") for each in (shape, (3, 3, 1, shape[-1])))
    flaxs = nn.Conv(shape[-1], (3, 3), feature_group_count=shape[-1], use_bias=False)
    ours, theirs = (
        with_gradients(
            lambda x, k, layer=layer: layer.apply({"params": {"kernel": k}}, x), x, kernel
        )
        for layer in (convolution.Depthwise(), flaxs)
    )
    for actual, expected in zip(ours, theirs):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_batch_normalisation_equals_flaxs_at_pytorchs_constants():
    x = rng.normal(0.3, 0.02, (4, 3, 2, 5)).astype("f4")  # Little variance, so epsilon matters.
    variables = {
        "params": {"scale": rng.uniform(0.5, 2, 5), "bias": rng.normal(size=5)},
        "batch_stats": {"mean": rng.normal(size=5), "var": rng.uniform(1e-4, 1e-3, 5)},
    }
    for train in (True, False):
        ours = BatchNorm().apply(variables, x, train=train, mutable=["batch_stats"])
        flaxs = nn.BatchNorm(not train, momentum=0.9, epsilon=1e-5)
        theirs = flaxs.apply(variables, x, mutable=["batch_stats"])
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-4), ours, theirs)


def shapes_of(architecture):
    images = jax.ShapeDtypeStruct((1, *architecture.size, 3), np.uint8)
    model = Backbone(architecture)
    return jax.eval_shape(lambda x: model.init(jax.random.key(0), x, method="embed"), images)


def count(params):
    return sum(leaf.size for leaf in jax.tree.leaves(params))


@pytest.mark.parametrize(
    ("trunk", "published"),  # torchvision's counts, less their ImageNet classifiers.
    [("resnet18", 11_689_512 - 513_000), ("resnet50", 25_557_032 - 2_049_000)],
)
def test_resnets_have_their_published_sizes(trunk, published):
    assert count(shapes_of(Architecture(trunk))["params"]["trunk"]) == published


@pytest.mark.parametrize(
    ("trunk", "size"), [("tiny", (32, 16)), ("alexnet", (67, 67)), ("dinov2_small", (28, 14))]
)
def test_bfloat16_compute_keeps_float32_parameters_and_features(trunk, size):
    model = Backbone(Architecture(trunk, size=size), classes=3, dtype=jnp.bfloat16)

    def start(x):
        outputs, variables = model.init_with_output(jax.random.key(0), x, train=True)
        return outputs._replace(maps=None), variables

    images = jax.ShapeDtypeStruct((2, *size, 3), np.float32)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(jax.eval_shape(start, images))} == {
        "float32"
    }
    assert "bf16" in str(jax.make_jaxpr(start)(images))


def test_the_split_siamese_network_equals_the_plain_one():
    model, (first, second) = SiameseNetwork(), rng.random((2, 3, *SIZE, 3), np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), first, second)
    assert count(shapes) == 1_010_537
    variables = jax.tree.map(lambda leaf: rng.normal(0, 0.04, leaf.shape).astype("f4"), shapes)

    @jax.jit
    def both(variables):
        bound = model.bind(variables)
        plain = bound(first.repeat(3, axis=0), np.tile(second, (3, 1, 1, 1))).reshape(3, 3)
        return plain, bound.compare(bound.encode(first), bound.encode(second))

    plain, split = both(variables)
    assert plain.std() > 1e-3
    np.testing.assert_allclose(split, plain, atol=1e-5)


@pytest.fixture(scope="module")
def tiny():
    """A tiny backbone's shapes, and random weights for it in PyTorch's names and layout."""
    shapes, weights = shapes_of(Architecture("tiny")), {}
    leaves = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
    for (_, part, *modules, leaf), value in flatten_dict(shapes).items():
        shape = (
            np.empty(value.shape).transpose(3, 2, 0, 1).shape if leaf == "kernel" else value.shape
        )
        if part == "trunk":
            weights[".".join([*modules, leaves.get(leaf, leaf)])] = rng.random(shape, np.float32)
    return shapes, weights


def imported(shapes, weights, tmp_path):
    safetensors.numpy.save_file(weights, tmp_path / "w.safetensors")
    return import_trunk(shapes, str(tmp_path / "w.safetensors"), Architecture("tiny"))


def test_prefixed_weights_load_completely(tiny, tmp_path):
    shapes, weights = tiny
    prefixed = {
        f"module.{key}": value for key, value in (weights | {"fc.bias": np.ones(9)}).items()
    }
    variables = imported(shapes, prefixed, tmp_path)
    trunk = [variables[collection]["trunk"] for collection in ("params", "batch_stats")]
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(trunk))
    assert trunk[0]["conv1"]["kernel"][1, 2, 0, 5] == weights["conv1.weight"][5, 0, 1, 2]


def test_weights_that_do_not_fit_are_listed(tiny, tmp_path):
    shapes, weights = tiny
    faulty = weights | {"extra.weight": np.ones(1), "bn1.bias": np.ones(2)}
    del faulty["conv1.weight"]
    with pytest.raises(
        UserError, match=r"(?s)Missing: conv1.weight.*extra.weight.*shape: bn1.bias"
    ):
        imported(shapes, faulty, tmp_path)


def test_a_checkpoints_pickled_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        content = {"state_dict": collections.OrderedDict(), "scheduler": Trap()}
        archive.writestr("model/data.pkl", pickle.dumps(content))
    with pytest.raises(UserError, match="holds no state dict"):
        read_state_dict(file.getvalue(), "model.pth")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(UserError, match=r"notes.pth is not a PyTorch state dict"):
        read_state_dict(b"some text", "notes.pth")
