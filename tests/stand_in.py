"""A detector for generated footage, in which people are all that is not the plain ground."""

import numpy as np
from scipy import ndimage

GROUND = (96, 160, 160)


def find(image):
    apart = np.abs(image.astype(int) - GROUND).max(-1) > 30
    found = ndimage.find_objects(ndimage.label(ndimage.binary_dilation(apart, iterations=2))[0])
    boxes = [(x.start, y.start, x.stop - x.start, y.stop - y.start, 0.9) for y, x in found]
    return [box for box in boxes if box[3] > 30]
