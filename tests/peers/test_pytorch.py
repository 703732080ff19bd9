"""Checks against PyTorch and timm: make test-peers. Those against torchreid need it installed."""

from pathlib import Path

import jax
import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image

from reid_jax import Run, score
from reid_jax.matching.distances import Euclidean
from reid_jax.matching.rerank import Reranker
from reid_jax.models.backbone import IMAGENET_MEAN, IMAGENET_STD, Architecture, Backbone
from reid_jax.models.pretrained import import_trunk

rng = np.random.default_rng(0)


def pictures(size):
    noise = rng.integers(255, size=(2, 32, 16, 3), dtype=np.uint8)
    return np.stack([Image.fromarray(each).resize(size[::-1]) for each in noise])


def as_tensor(pixels):
    return torch.tensor((pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD).float().permute(0, 3, 1, 2)


def imported(architecture, source):
    model, pixels = Backbone(architecture), pictures(architecture.size)
    variables = jax.jit(lambda x: model.init(jax.random.key(0), x, method="embed"))(pixels)
    return model, import_trunk(variables, source, architecture), pixels


@pytest.mark.parametrize(
    ("trunk", "name", "size"),
    [
        ("resnet18", "resnet18.tv_in1k", (128, 64)),
        ("resnet18", "resnet18.a1_in1k", (224, 224)),
        ("resnet50", "resnet50.tv_in1k", (256, 128)),
        ("dinov2_base", "vit_base_patch14_dinov2.lvd142m", (252, 126)),
    ],
)
def test_imported_trunks_equal_timms(trunk, name, size):
    architecture = Architecture(trunk, "plain", size=size, unit_length=False)
    model, variables, pixels = imported(architecture, f"timm/{name}")
    options = {"img_size": size} if "vit" in name else {}
    theirs = timm.create_model(name, pretrained=True, num_classes=0, **options).eval()
    ours = jax.jit(lambda v, x: model.apply(v, x, method="embed"))(variables, pixels)
    expected = theirs(as_tensor(pixels)).detach().numpy()
    print(f"{name}: largest difference {np.abs(ours - expected).max():.1e}")
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)


def test_alexnet_takes_torchvisions_convolutions(tmp_path):
    theirs = torchvision.models.alexnet()
    torch.save(theirs.state_dict(), tmp_path / "alexnet.pth")
    _, variables, _ = imported(Architecture("alexnet", size=(227, 227)), f"{tmp_path}/alexnet.pth")
    kernel = variables["params"]["trunk"]["features.10"]["kernel"]
    np.testing.assert_array_equal(kernel, theirs.features[10].weight.detach().permute(2, 3, 1, 0))


@pytest.mark.parametrize(("name", "as_zip"), [("resnet50", True), ("resnet50_fc512", False)])
def test_a_torchreid_checkpoint_gives_torchreids_features(name, as_zip, tmp_path):
    torchreid = pytest.importorskip("torchreid")
    theirs = torchreid.models.build_model(name, 751, pretrained=False, use_gpu=False)
    theirs.load_state_dict(
        timm.create_model("resnet50.tv_in1k", True, num_classes=0).state_dict(), strict=False
    )
    optimiser = torch.optim.Adam(theirs.parameters())
    checkpoint = {
        "state_dict": torch.nn.DataParallel(theirs).state_dict(),
        "rank1": np.float32(0.9),
        "optimizer": optimiser.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimiser, [20]).state_dict(),
    }
    torch.save(checkpoint, tmp_path / "model.pth.tar-60", _use_new_zipfile_serialization=as_zip)
    crops = [Image.fromarray(each) for each in pictures((128, 64))]
    resized = np.stack([torchvision.transforms.Resize((256, 128))(crop) for crop in crops])
    expected = theirs.eval()(as_tensor(resized)).detach()
    np.testing.assert_allclose(
        Run.load(tmp_path / "model.pth.tar-60").embed(crops), expected, atol=1e-4
    )


def test_reranking_equals_torchreids():
    torchreid = pytest.importorskip("torchreid")
    points = rng.normal(size=(60, 32))[rng.integers(60, size=900)] + rng.normal(size=(900, 32))
    query, gallery = np.split(points.astype(np.float32), [100])
    pairs = (query, gallery), (query, query), (gallery, gallery)
    expected = torchreid.utils.re_ranking(*(Euclidean(b)(a) for a, b in pairs))
    np.testing.assert_allclose(Reranker(query, gallery)(np.arange(100)), expected, atol=1e-4)


def test_the_manuals_pytorch_example_writes_a_feature_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text()
    batch = torch.eye(3), torch.arange(3)
    loaders = {"query": [(*batch, torch.zeros(3))], "gallery": [(*batch, torch.ones(3))] * 2}
    names = {"model": torch.nn.Linear(3, 4), "loaders": loaders}
    exec(manual.split("```python\n")[1].split("```")[0], names)
    assert score("features.npz", ["cmc"])["rows"][0]["mAP"] == 100


def test_the_original_vit_gives_the_features_of_transformers():
    transformers, name = pytest.importorskip("transformers"), "google/vit-base-patch16-224"
    images = np.random.default_rng(0).random((1, 224, 224, 3), np.float32)
    with torch.no_grad():
        theirs = transformers.ViTModel.from_pretrained(name, layer_norm_eps=1e-6).eval()
        expected = theirs(torch.tensor(images).permute(0, 3, 1, 2)).last_hidden_state[:, 0]
    model = Backbone(
        Architecture("vit_base", "plain", size=(224, 224), mean=(0,) * 3, std=(1,) * 3)
    )
    variables = import_trunk(model.shapes(), name, model.architecture)
    np.testing.assert_allclose(jax.jit(model.apply)(variables, images).feature, expected, atol=1e-4)
