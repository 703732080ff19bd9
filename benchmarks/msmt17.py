"""Time and memory at MSMT17's size, with generated features on its real labels.

python benchmarks/msmt17.py FOLDER_WITH_ITS_LISTS
"""

import sys
import tempfile

import numpy as np
from timing import REID_JAX, features_for, print_header, print_row, whole_process

from reid_jax import FeatureSet
from reid_jax.data.layouts import load_dataset
from reid_jax.labels import codes

records = load_dataset(sys.argv[1]).records
test = records[records.split != "train"]
crops = test.crops(features_for(codes(test.person), 256, np.random.default_rng(0)))
JOBS = (
    "--protocols cmc",
    "--protocols cmc --rerank",
    "--protocols fsp --more-views --shared-people 100",
    "--protocols vsp",
)
with tempfile.TemporaryDirectory() as folder:
    FeatureSet({split: crops[test.split == split] for split in ("query", "gallery")}).save(
        f"{folder}/f.npz"
    )
    print_header("`reid-jax score`", "seconds", "peak MB")
    for job in JOBS:
        print_row(f"`{job}`", *whole_process(*REID_JAX, "score", f"{folder}/f.npz", *job.split()))
