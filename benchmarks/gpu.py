"""All that the manual says of one GPU, in one command and within ten minutes.

    python benchmarks/gpu.py MARKET --out gpu.json

It checks the GPU's results against the CPU's (agreement.py), times it beside PyTorch
(throughput.py), and then trains and scores `bot` on Market-1501, as a whole process with nothing
compiled beforehand. The JSON is written after each part, and names any part that failed.

It needs neither TensorFlow nor ml-collections. With --weights, a file of ImageNet's ResNet-50, it
needs no network. --rehearse runs the same lines at a size that suits a CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import device_kind

ROOT = Path(__file__).resolve().parents[1]
FULL = {
    "agreement": "--models resnet50 gru siamese --jobs 11",
    "throughput": "--trunks resnet50 --steps 100 --embed 8192",
    "bot": "",
}
REHEARSAL = {
    "agreement": "--models gru --jobs 2",
    "throughput": "--trunks resnet18 --batch 8 --steps 1 --embed 16",
    "bot": "--config.backbone.steps=2 --config.backbone.size=32,16",
}


def parts(args, folder):
    """Yield each part's name, its command, and the JSON file that it writes."""
    for name, own in (("agreement", [f"--weights={args.weights}"]), ("throughput", [])):
        out = folder / f"{name}.json"
        yield name, [ROOT / f"benchmarks/{name}.py", f"--json={out}", *own], out
    workdir = Path(args.workdir or folder / "bot").resolve()
    flags = [f"--config.data.root={args.root}", f"--config.backbone.weights={args.weights}"]
    command = ["-m", "reid_jax.main", "--config=cmc:bot", f"--workdir={workdir}", *flags]
    yield "bot", command, workdir / "cmc/results.json"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("root", metavar="MARKET")
    parser.add_argument("--out", default="gpu.json")
    parser.add_argument("--weights", default="timm/resnet50.tv_in1k")
    parser.add_argument("--workdir", help="a new folder, to keep the trained model in")
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not os.path.exists(args.root):
        parser.error(f"{args.root} does not exist")

    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    report = {"device": device_kind(), "cpu_cores": os.process_cpu_count()}
    if report["device"] == "cpu" and not args.rehearse:
        parser.error("JAX finds no accelerator. Install the `cuda` extra, or add --rehearse")
    failed, began = [], time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        # A bare host need not install the project.
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"PYTHONPATH": path, "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        for name, command, out in parts(args, Path(folder)):
            start, sizes = time.perf_counter(), (REHEARSAL if args.rehearse else FULL)[name]
            done = subprocess.run([sys.executable, *command, *sizes.split()], env=env)
            failed += [name] * bool(done.returncode)
            rows = json.loads(out.read_text()) if out.exists() else None
            if name == "bot" and rows:
                rows = {"rows": rows["rows"], "meta": rows["meta"]}
            report[name] = {"seconds": round(time.perf_counter() - start, 1), "results": rows}
            report |= {"seconds": round(time.perf_counter() - began, 1), "failed": failed}
            Path(args.out).write_text(json.dumps(report, indent=1))
    print(f"Wrote {args.out}, after {report['seconds']:.0f} seconds.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
