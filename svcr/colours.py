"""The layout of the colour descriptor, which extraction writes and pseudo-queries read."""

# The histogram bins. Skin has a separate bin, so that faces and arms are not counted as orange.
NAMES = (
    "black",
    "white",
    "gray",
    "red",
    "orange",
    "yellow",
    "green",
    "blue",
    "purple",
    "pink",
    "brown",
    "skin",
)

# x1, y1, x2, y2 as fractions of a box. The regions exclude its edges, which are mostly background.
REGIONS = {
    "whole": (0.2, 0.15, 0.8, 0.85),
    "head": (0.3, 0.0, 0.7, 0.15),
    "top": (0.25, 0.22, 0.75, 0.55),
    "bottom": (0.25, 0.58, 0.75, 0.9),
}
