"""One probe against 1,000 subjects: the split network, and both images through the whole one."""

import jax
import numpy as np
from timing import best_of, print_header, print_row

from reid_jax.models.siamese import SIZE, SiameseNetwork
from reid_jax.papers.siamese_cascade.scorer import Siamese
from reid_jax.workdir.model_files import StoredModel

pixels = np.random.default_rng(0).integers(255, size=(1001, *SIZE, 3), dtype=np.uint8)
probe, gallery = pixels[:1], pixels[1:]
model = SiameseNetwork()
variables = jax.jit(model.init)(jax.random.key(0), probe / 255, probe / 255)
siamese = Siamese(StoredModel("siamese", {"mirror": False}, variables))
maps = siamese.encode(gallery)


@jax.jit
def plain(variables, firsts, seconds):
    return jax.lax.map(
        lambda pair: model.apply(variables, pair[0] / 255, pair[1] / 255), (firsts, seconds)
    )


pairs = [
    jax.device_put(side.reshape(-1, 10, *SIZE, 3)) for side in (probe.repeat(1000, 0), gallery)
]
plain_time, expected = best_of(3, lambda: np.asarray(plain(variables, *pairs)).ravel())
split_time, actual = best_of(10, lambda: siamese.similarity(siamese.encode(probe), maps)[0])
print_header("plain, ms", "split, ms", "speed-up", "largest difference")
gap = float(np.abs(actual - expected).max())
print_row(1000 * plain_time, 1000 * split_time, f"{plain_time / split_time:.0f}×", gap)
