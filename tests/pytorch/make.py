"""Writes the files here with PyTorch and torchvision, so that the tests need neither."""

import collections
import io
import json
import pickle
import struct
import tarfile
from pathlib import Path

import safetensors.torch
import seeded
import torch
import torchvision

HERE = Path(__file__).parent
GRID = torch.arange(24.0).reshape(2, 3, 4) / 8 - 1  # Exact in every type.


def checkpoints():
    state = collections.OrderedDict(
        whole=torch.nn.Parameter(GRID),
        view=GRID[1, 1:, ::2].T,
        half=GRID.half(),
        bfloat=GRID.bfloat16(),
        double=GRID.double(),
        count=torch.tensor(7),
    )
    optimiser = torch.optim.Adam([state["whole"]], lr=0)
    state["whole"].sum().backward()
    optimiser.step()
    checkpoint = {
        "best": torch.tensor(0.9),
        "optimizer": optimiser.state_dict(),
        "ema": {"state_dict": {"whole": GRID * 2}},
        "model_state_dict": state,
    }
    torch.save(checkpoint, HERE / "zip.pth")
    torch.save({"net_dict": state}, HERE / "before_1.6.pth", _use_new_zipfile_serialization=False)
    copies = {key: value.detach().contiguous().clone() for key, value in state.items()}
    safetensors.torch.save_file(copies, HERE / "state.safetensors")
    torch.save({"encoder": {"a": GRID}, "head": {"b": GRID}}, HERE / "two_parts.pth")
    torch.save(torch.nn.Linear(2, 2), HERE / "module.pth")


def first_format():
    """PyTorch still reads its tar format, but no longer writes it. So write it, and check."""

    class Writer(pickle.Pickler):
        def persistent_id(self, value):
            return {"<whole>": "10", "<view>": "11"}.get(value) if isinstance(value, str) else None

    class Parameter:
        def __reduce__(self):
            return torch.nn.Parameter, (), ("<whole>", None, None, True, False)

    def dumps(*values):
        return b"".join(pickle.dumps(value, 2) for value in values)

    def tensor(key, storage, *numbers):
        layout = struct.pack(f"<{len(numbers) + 1}q", len(numbers) // 2, *numbers)
        return dumps((key, storage, torch.FloatTensor.__name__)) + layout

    state = io.BytesIO()
    Writer(state, 2).dump(collections.OrderedDict(whole=Parameter(), view="<view>"))
    values = struct.pack("<q", 24) + GRID.numpy().tobytes()
    parts = {
        "storages": dumps(1, (1, "cpu", torch.FloatStorage)) + values + dumps([(2, 1, 12, 12)]),
        "tensors": dumps(2) + tensor(10, 1, 2, 3, 4, 12, 4, 1, 0) + tensor(11, 2, 2, 2, 2, 4, 4),
        "pickle": state.getvalue(),
    }
    with tarfile.open(HERE / "tar.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in parts.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    read = torch.load(HERE / "tar.pth", weights_only=False)
    assert read["whole"].equal(GRID) and read["view"].equal(GRID[1, 1:, ::2].T)


def features(name):
    model = getattr(torchvision.models, name)()
    model.fc = torch.nn.Identity()
    for key, value in model.state_dict().items():
        if value.ndim:
            value.copy_(torch.from_numpy(seeded.weight(key, value.shape)))
    normalise = torchvision.transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    pictures = normalise(torch.from_numpy(seeded.PICTURES).permute(0, 3, 1, 2) / 255)
    return model.eval()(pictures)[:, :16].double().round(decimals=6).tolist()


if __name__ == "__main__":
    checkpoints()
    first_format()
    expected = {name: features(name) for name in ("resnet18", "resnet50")}
    (HERE / "features.json").write_text(json.dumps(expected) + "\n")
