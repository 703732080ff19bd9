"""The one door to TensorFlow, which takes seconds to import and must leave the GPUs to JAX."""

import contextlib
import os
from types import ModuleType


def import_tensorflow() -> ModuleType:
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":  # JAX sets 1, which lets idle warnings by.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # It only announces itself.
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # The caller's own program has started TensorFlow.
        tf.config.set_visible_devices([], "GPU")
    return tf


def import_tfds() -> ModuleType:
    os.environ.setdefault("NO_GCE_CHECK", "true")  # Or it probes the network for credentials.
    import tensorflow_datasets as tfds

    return tfds
