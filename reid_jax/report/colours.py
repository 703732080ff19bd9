"""One colour for each method, the same in every plot."""

import colorsys
import zlib

# Kin share a hue: greys fuse nothing, blues pool, greens learn, and reds refine the gallery.
COLOURS = {
    "single": "#8c8c8c",
    "last_view": "#2b2b2b",
    "mean": "#1f5fbf",
    "unit_mean": "#17becf",
    "max": "#9467bd",
    "score": "#e377c2",
    "max_prob": "#8c564b",
    "gru": "#9bbb22",
    "gru_mloss": "#12804a",
    "adaptive_local": "#e6b800",
    "adaptive": "#f07800",
    "adaptive_time": "#b5122e",
    "siamese": "#3d4a8f",
    "colour_cascade": "#d9542b",
    "feature_cascade": "#0f9b8e",
    # Lines that are not methods, and that stand side by side.
    "fusion": "#0b6e99",
    "no fusion": "#c77d2e",
    "repeated k times": "#1a7a52",
    "once": "#a04fb0",
    "": "#44546a",  # A lone line, which needs no name.
}


def colour(name: str) -> str:
    """Return a built-in method's colour, or one that follows from the name alone."""
    if name in COLOURS:
        return COLOURS[name]
    rest, hue = divmod(zlib.crc32(name.encode(errors="replace")), 360)
    channels = colorsys.hls_to_rgb(hue / 360, 0.3 + 0.1 * (rest % 3), 0.7)
    return "#" + bytes(round(255 * each) for each in channels).hex()
