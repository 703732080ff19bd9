"""Other tools' re-ID models, each made, fed and saved by its own code, with seeded weights.

REID_TOOLS names a folder with checkouts of deep-person-reid, reid-strong-baseline,
Person_reID_baseline_pytorch, fast-reid, TransReID and PersonViT. Run as a program, this records
each model's keys and features, so that tests/test_families.py needs none of them.
"""

import collections.abc
import contextlib
import gzip
import importlib
import json
import os
import runpy
import sys
import types
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torchvision
from PIL import Image
from torch.nn.functional import normalize
from torchvision import transforms as T

sys.path.insert(0, str(Path(__file__).parents[1]))
from pytorch import seeded

TOOLS = Path(os.environ.get("REID_TOOLS", "."))
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@contextlib.contextmanager
def inside(tool):
    """Let a tool be imported, and forget it afterwards, as their modules share names."""
    folder = str(TOOLS / tool)
    six = types.SimpleNamespace(container_abcs=collections.abc)  # Gone from PyTorch 2.
    sys.modules["torch._six"], collections.Mapping = six, collections.abc.Mapping
    with mock.patch.object(sys, "path", [folder, *sys.path]):
        yield Path(folder)
        own = [n for n, m in sys.modules.items() if folder in str(vars(m).get("__spec__"))]
    for name in own:
        del sys.modules[name]


def seed(model):
    for key, value in model.state_dict().items():
        if value.ndim:
            value.copy_(torch.from_numpy(seeded.weight(key, value.shape)))
    return model.eval()


def batch(transform):
    return torch.stack([transform(Image.fromarray(crop)) for crop in seeded.CROPS])


def usual(size, mean, std, filter=T.InterpolationMode.BILINEAR):
    return batch(T.Compose([T.Resize(size, filter), T.ToTensor(), T.Normalize(mean, std)]))


def torchreid(file, name):
    make = runpy.run_path(str(TOOLS / f"deep-person-reid/torchreid/models/{file}.py"))[name]
    model = seed(make(num_classes=7, pretrained=False))
    features = model(usual((256, 128), *IMAGENET))
    return {"state_dict": model.state_dict()}, normalize(features) if "ain" in name else features


def bag_of_tricks(config, *options):
    with inside("reid-strong-baseline") as folder:
        cfg = importlib.import_module("config").cfg
        cfg.merge_from_file(folder / f"configs/{config}.yml")
        cfg.merge_from_list(["MODEL.PRETRAIN_CHOICE", "self", *options])
        model = seed(importlib.import_module("modeling").build_model(cfg, 7))
    images = usual(cfg.INPUT.SIZE_TEST, cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD)
    return model.state_dict(), normalize(model(images))


def layumi(**options):
    ibn = TOOLS / "reid-strong-baseline/modeling/backbones/resnet_ibn_a.py"
    with (
        inside("Person_reID_baseline_pytorch"),
        # In place of downloads of ImageNet weights.
        mock.patch("torchvision.models.resnet50", return_value=torchvision.models.resnet50()),
        mock.patch("torch.hub.load", return_value=runpy.run_path(str(ibn))["resnet50_ibn_a"](2)),
    ):
        model = seed(importlib.import_module("model").ft_net(7, **options))
    saved = model.state_dict()
    model.classifier.classifier = torch.nn.Sequential()  # From here on, as its test.py does.
    images = usual((256, 128), *IMAGENET, T.InterpolationMode.BICUBIC)
    return saved, normalize(model(images) + model(images.flip(3)))


def fast_reid(config, *options):
    with inside("fast-reid") as folder:
        cfg = importlib.import_module("fastreid.config").get_cfg()
        cfg.merge_from_file(str(folder / f"configs/Market1501/{config}.yml"))
        here = ["MODEL.DEVICE", "cpu", "MODEL.BACKBONE.PRETRAIN", False]
        cfg.merge_from_list([*here, "MODEL.HEADS.NUM_CLASSES", 7, *options])
        model = seed(importlib.import_module("fastreid.modeling").build_model(cfg))
        with mock.patch.dict(sys.modules, faiss=mock.Mock()):
            transforms = importlib.import_module("fastreid.data.transforms")
    features = model(batch(transforms.build_transforms(cfg, is_train=False)))
    return {"model": model.state_dict(), "epoch": 59}, normalize(features)


def transreid(tool, config, *options):
    with inside(tool) as folder:
        cfg = importlib.import_module("config").cfg
        cfg.merge_from_file(folder / f"configs/{config}.yml")
        cfg.merge_from_list(["MODEL.PRETRAIN_CHOICE", "none", *options])
        model = seed(importlib.import_module("model").make_model(cfg, 7, camera_num=6, view_num=1))
    images = usual(cfg.INPUT.SIZE_TEST, cfg.INPUT.PIXEL_MEAN, cfg.INPUT.PIXEL_STD)
    return model.state_dict(), normalize(model(images, cam_label=torch.tensor([2, 2])))


PERSON_VIT = "PersonViT/transreid_pytorch"
FAMILIES = {
    **{
        f"osnet_{w}": partial(torchreid, "osnet", f"osnet_{w}")
        for w in ("x1_0", "x0_75", "x0_5", "x0_25", "ibn_x1_0")
    },
    **{
        f"osnet_ain_{w}": partial(torchreid, "osnet_ain", f"osnet_ain_{w}")
        for w in ("x1_0", "x0_25")
    },
    **{f"torchreid_{n}": partial(torchreid, "resnet", n) for n in ("resnet34", "resnet50_fc512")},
    "bot": partial(bag_of_tricks, "softmax_triplet"),
    "bot_ibn": partial(bag_of_tricks, "softmax_triplet", "MODEL.NAME", "resnet50_ibn_a"),
    "bot_no_neck": partial(bag_of_tricks, "baseline"),
    "layumi": layumi,
    "layumi_ibn": partial(layumi, ibn=True, linear_num=256),
    "layumi_stride_1": partial(layumi, stride=1, linear_num=0),
    **{
        f"fast_reid_{config}": partial(fast_reid, config)
        for kind in ("bagtricks", "AGW", "sbs")
        for config in (f"{kind}_R50", f"{kind}_R50-ibn")
    },
    "fast_reid_reduced": partial(fast_reid, "bagtricks_R50", "MODEL.HEADS.EMBEDDING_DIM", 64),
    "transreid_baseline": partial(transreid, "TransReID", "Market/vit_base"),
    "transreid": partial(transreid, "TransReID", "Market/vit_transreid_stride"),
    "personvit_small": partial(transreid, PERSON_VIT, "market/vit_small"),
    "personvit_small_ics_384": partial(
        transreid,
        PERSON_VIT,
        "market/vit_small_ics",
        "INPUT.SIZE_TRAIN",
        [384, 128],
        "INPUT.SIZE_TEST",
        [384, 128],
    ),
}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    record = {}
    for name, make in FAMILIES.items():
        saved, features = make()
        state = saved.get("state_dict") or saved.get("model") or saved
        shapes = {key: list(value.shape) for key, value in state.items() if value.ndim}
        record[name] = {"shapes": shapes, "features": seeded.sample(features.numpy()).tolist()}
    seeded.FAMILIES.write_bytes(gzip.compress(json.dumps(record).encode(), mtime=0))
