"""From image files to features on a CPU, beside torchreid, PyTorch, ONNX Runtime and OpenVINO.

    python benchmarks/embedding.py FOLDER_OF_JPEGS

It needs torchreid, torchvision and openvino. OSNet's weights are random.
Each contender has a process of its own, and they take turns for several rounds, of which the best
counts. All decode and resize with Pillow. The peers try several batch sizes and ways to share the
cores, and run with their best.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from timing import best_of, print_header, print_row

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO runs without it.

IMAGES = {"osnet_x0_25": 1024, "osnet_ain_x1_0": 192, "resnet50": 128}
CORES = os.process_cpu_count()
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SCALE, SHIFT = (np.tile(each, (128, 1)) for each in (1 / 255 / STD, MEAN / STD))


def prepared(paths):
    """Return float32 [images, 3, 256, 128], which lies channels-last in memory."""
    pixels = [Image.open(path).convert("RGB").resize((128, 256), Image.BILINEAR) for path in paths]
    return (np.stack(pixels) * SCALE - SHIFT).transpose(0, 3, 1, 2)


def in_batches(function, batch, threads):
    def embed(paths):
        parts = (paths[at : at + batch] for at in range(0, len(paths), batch))
        with ThreadPoolExecutor(threads) as pool:
            return np.concatenate(list(pool.map(lambda part: function(prepared(part)), parts)))

    return embed


# Each contender yields the ways in which it can embed a list of paths.


def ours(folder, name, paths, precision):
    from reid_jax import Run

    run = Run.load(folder / "model.pth")
    if precision == "int8":
        run = run.calibrated(lambda row: Path(paths[row]).read_bytes(), len(paths))
    yield run.embedder.in_jax().embed if precision == "jax" else run.embed


def torchreid(folder, name, paths, precision):
    from torchreid.utils import FeatureExtractor

    extractor = FeatureExtractor(name, str(folder / "model.pth"), device="cpu", verbose=False)
    for batch in (4, 8, 32):
        yield lambda paths, n=batch: np.concatenate(
            [extractor(paths[at : at + n]).numpy() for at in range(0, len(paths), n)]
        )


def pytorch(folder, name, paths, precision, tuned=False):
    import torch

    dtype = getattr(torch, precision)
    network = torch.jit.load(folder / "traced.pt").to(dtype, memory_format=torch.channels_last)
    # Freezing folds batch normalisation into the convolutions.
    network = torch.jit.freeze(network) if tuned else network
    for batch, threads in ((8, 1), (4, CORES), (16, CORES)) if tuned else ((4, 1), (8, 1), (32, 1)):

        def features(images, threads=threads):
            torch.set_num_threads(CORES // threads)
            with torch.inference_mode():
                return network(torch.from_numpy(images).to(dtype)).float().numpy()

        yield in_batches(features, batch, threads)


def onnx_runtime(folder, name, paths, precision):
    import onnxruntime

    for batch, threads in ((8, 1), (2, CORES), (8, CORES)):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = CORES // threads
        session = onnxruntime.InferenceSession(folder / "model.onnx", options)
        yield in_batches(lambda x, s=session: s.run(None, {"x": x})[0], batch, threads)


def openvino(folder, name, paths, precision):
    import openvino

    for batch, threads in ((8, 1), (2, CORES), (8, CORES)):
        model = openvino.Core().read_model(folder / "model.onnx")
        model.reshape([batch, 3, 256, 128])
        kind = {"float32": "f32", "bfloat16": "bf16"}[precision]
        options = {"INFERENCE_PRECISION_HINT": kind, "NUM_STREAMS": threads}
        compiled = openvino.Core().compile_model(model, "CPU", options)
        idle = [compiled.create_infer_request() for _ in range(2 * threads)]

        def features(images, idle=idle):
            result = (request := idle.pop()).infer([np.ascontiguousarray(images)])[0]
            idle.append(request)
            return result

        yield in_batches(features, batch, 2 * threads)


CONTENDERS = {
    "reid-jax": (ours, "float32"),
    "reid-jax, int8": (ours, "int8"),
    "reid-jax, made to use JAX": (ours, "jax"),
    "torchreid": (torchreid, "float32"),
    "PyTorch, channels-last": (pytorch, "float32"),
    "PyTorch, channels-last, bfloat16": (pytorch, "bfloat16"),
    "The same, frozen, a call for each core": (partial(pytorch, tuned=True), "bfloat16"),
    "ONNX Runtime": (onnx_runtime, "float32"),
    "OpenVINO": (openvino, "float32"),
    "OpenVINO, bfloat16": (openvino, "bfloat16"),
}


def save_model(folder, name):
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchreid.models import build_model

    model, images = build_model(name, 751, pretrained=False), torch.randn(8, 3, 256, 128)
    if name == "resnet50":  # With random weights, int8 would be refused as too coarse.
        trunk = load_file(hf_hub_download("timm/resnet50.tv_in1k", "model.safetensors"))
        model.load_state_dict(trunk, strict=False)
    else:
        with torch.no_grad():  # So that batch normalisation has statistics that suit the weights.
            for _ in range(30):
                model(images[:2])
    torch.save(model.eval().state_dict(), folder / "model.pth")
    torch.jit.trace(model, images).save(folder / "traced.pt")
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(model, images, folder / "model.onnx", **options)


def contend(contender, folder, name, paths):
    """Choose the fastest way, and then time a round for each line of input."""
    ways, precision = CONTENDERS[contender]
    sample = paths[: len(paths) // 4]
    embed = min(
        ways(folder, name, paths, precision), key=lambda way: best_of(2, lambda: way(sample))[0]
    )
    print("=", json.dumps(embed(paths[:8]).tolist()), flush=True)
    for _ in sys.stdin:
        print("=", len(paths) / best_of(1, lambda: embed(paths))[0], flush=True)


def answer(process):
    return json.loads(next(line for line in process.stdout if line.startswith("= "))[2:])


def compare(name, rounds):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *sys.argv, "--models", name, "--scratch", folder]
        subprocess.run([*command, "--contender=none"], check=True)
        processes, features = {}, {}
        for contender in CONTENDERS:
            if "int8" not in contender or name == "resnet50":
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                processes[contender] = subprocess.Popen(
                    [*command, "--contender", contender], **pipes
                )
                found = np.array(answer(processes[contender]))
                features[contender] = found / np.linalg.norm(found, axis=1, keepdims=True)
        rates = dict.fromkeys(processes, 0.0)
        for _, (contender, process) in itertools.product(range(rounds), processes.items()):
            print(file=process.stdin, flush=True)
            rates[contender] = max(rates[contender], answer(process))
        for process in processes.values():
            process.communicate()
    best = max(rate for contender, rate in rates.items() if "reid-jax" in contender)
    for contender, rate in rates.items():
        error = np.linalg.norm(features[contender] - features["torchreid"], axis=1).mean()
        print_row(name, contender, rate, f"{best / rate:.2f}×", f"{error:.0e}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", default=list(IMAGES), choices=IMAGES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.contender == "none":
        save_model(args.scratch, args.models[0])
    elif args.contender:
        paths = sorted(map(str, args.folder.glob("*.jpg")))[: IMAGES[args.models[0]]]
        contend(args.contender, args.scratch, args.models[0], paths)
    else:
        print_header("model", "contender", "images/s", "our best over this", "feature's error")
        for name in args.models:
            compare(name, args.rounds)


if __name__ == "__main__":
    main()
