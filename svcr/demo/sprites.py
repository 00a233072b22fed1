"""The demo's objects and backgrounds, drawn with Pillow. Each object belongs to a COCO class."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from random import Random

from PIL import Image, ImageDraw, ImageFont, ImageOps

CANVAS_SIDE = 400  # about three times a sprite's final size, so that resizing smooths its edges
BACKGROUND_COLOURS = [("#cfe3f2", "#a9c79a"), ("#f1e9da", "#c9b79c"), ("#e4e7ec", "#aeb6c2")]  # top and bottom


@dataclass(frozen=True)
class ObjectClass:
    """A kind of object: the nouns for it, and a function that draws it on a square of CANVAS_SIDE pixels."""

    nouns: tuple[str, ...]  # no two classes share a noun
    draw: Callable[[ImageDraw.ImageDraw], None]


def _draw_stop_sign(canvas: ImageDraw.ImageDraw) -> None:
    for radius, colour in ((212, "#555555"), (208, "white"), (192, "#c8102e")):
        canvas.regular_polygon((200, 200, radius), 8, fill=colour)
    canvas.text((200, 200), "STOP", "white", ImageFont.load_default(128), anchor="mm", stroke_width=3)


def _draw_clock(canvas: ImageDraw.ImageDraw) -> None:
    def locate_point(hour: float, radius: float) -> tuple[float, float]:
        return 200 + radius * math.sin(hour * math.pi / 6), 200 - radius * math.cos(hour * math.pi / 6)

    canvas.circle((200, 200), 198, "#fdfbf3", "#3b2a1a", width=22)
    for hour in range(1, 13):
        canvas.text(
            locate_point(hour, 142), str(hour), "black", ImageFont.load_default(48), anchor="mm", stroke_width=1
        )
    for hand_hour, length, width in ((10.2, 85, 14), (2, 120, 9)):
        canvas.line([(200, 200), locate_point(hand_hour, length)], "black", width)
    canvas.circle((200, 200), 13, "black")


def _draw_traffic_light(canvas: ImageDraw.ImageDraw) -> None:
    canvas.rounded_rectangle((115, 0, 285, 399), 28, "#1d1f22", "#e3b505", width=9)
    for y, colour in ((78, "#f5261b"), (200, "#ffb703"), (322, "#17c653")):
        canvas.circle((200, y), 54, colour, "#45484d", width=8)


def _draw_umbrella(canvas: ImageDraw.ImageDraw) -> None:
    canvas.line([(200, 10), (200, 290)], "#333333", 10)
    canvas.arc((140, 255, 206, 322), 0, 180, "#5a3a1a", 15)
    for half_width, colour in ((199, "#1d4e9e"), (135, "#3f7fdc"), (50, "#1d4e9e")):
        canvas.pieslice((200 - half_width, 30, 200 + half_width, 430), 180, 360, colour, "#10284f", width=3)
    for left, right in ((1, 65), (65, 150), (150, 250), (250, 335), (335, 399)):
        canvas.chord((left, 210, right, 254), 180, 360, (0, 0, 0, 0))
    canvas.line([(200, 210), (200, 240)], "#333333", 10)


def _draw_scissors(canvas: ImageDraw.ImageDraw) -> None:
    for side in (-1, 1):
        blade = [(200 + side * x, y) for x, y in ((-85, 0), (-48, 130), (0, 225), (48, 285), (66, 268), (16, 175))]
        canvas.polygon(blade, "#b9c0c8", "#4d535a", width=4)
    for side in (-1, 1):
        canvas.ellipse((200 + side * 78 - 56, 258, 200 + side * 78 + 56, 398), None, "#e8590c", width=22)
    canvas.circle((200, 198), 9, "#33373c")


OBJECT_CLASSES = (
    ObjectClass(("stop sign", "road sign"), _draw_stop_sign),
    ObjectClass(("clock", "wall clock"), _draw_clock),
    ObjectClass(("traffic light", "traffic signal"), _draw_traffic_light),
    ObjectClass(("umbrella", "parasol"), _draw_umbrella),
    ObjectClass(("scissors", "shears"), _draw_scissors),
)


@cache
def render_sprite(object_class: ObjectClass) -> Image.Image:
    """Return an RGBA image that is cropped to the object."""
    image = Image.new("RGBA", (CANVAS_SIDE, CANVAS_SIDE))
    object_class.draw(ImageDraw.Draw(image))
    return image.crop(image.getbbox())


def render_background(size: tuple[int, int], random: Random) -> Image.Image:
    """Return a vertical gradient whose (width, height) is `size`."""
    return ImageOps.colorize(Image.linear_gradient("L").resize(size), *random.choice(BACKGROUND_COLOURS))
