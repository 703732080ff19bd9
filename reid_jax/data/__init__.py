"""Records, data set layouts, decoding, sampling and augmentation."""
