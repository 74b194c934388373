"""Text in any script, from whichever of the machine's fonts has each character."""

import functools
import math
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

Font = ImageFont.FreeTypeFont

_FOLDERS = (
    *("~/.local/share/fonts", "~/.fonts", "/usr/local/share/fonts", "/usr/share/fonts"),
    *("~/Library/Fonts", "/Library/Fonts", "/System/Library/Fonts", "$WINDIR/Fonts"),
)
_STYLED = ("bold", "italic", "oblique", "mono", "serif", "condensed", "light", "thin", "black")
_NO_CHARACTER = "\U0010fffe"
_PROBE_POINTS = 24

_lock = threading.Lock()  # a FreeType face is for one thread at a time


class RenderedText(NamedTuple):
    """A piece of text, drawn as a mask."""

    mask: Image.Image
    missing: str  # the characters that no font has


@functools.lru_cache(2048)
def render_text(text: str, points: int, preferred: str | None) -> RenderedText:
    with _lock:
        runs = list(_runs(text, preferred))
        missing = "".join(run for run, path in runs if path is None)
        # Their code points at least tell two labels apart, as a row of boxes would not.
        drawn = [(ascii(r)[1:-1] if path is None else r, _font(path, points)) for r, path in runs]
        widths = [font.getlength(run) for run, font in drawn]
        mask = Image.new("L", (max(1, math.ceil(sum(widths))), round(points * 1.4)))
        for index, (run, font) in enumerate(drawn):
            at = sum(widths[:index]), round(points * 1.05)
            ImageDraw.Draw(mask).text(at, run, fill=255, font=font, anchor="ls")
    return RenderedText(mask, missing)


def _runs(text: str, preferred: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield the longest pieces of the text that one font can draw, each with that font.

    Long pieces keep joined and right-to-left scripts intact.
    """
    if not text:
        return

    def reach(path: str) -> int:
        return next((i for i, char in enumerate(text) if not _has(path, char)), len(text))

    best, longest = None, 0
    for path in _candidates(preferred):
        if (length := reach(path)) > longest:
            best, longest = path, length
        if longest == len(text):
            break
    yield text[: longest or 1], best
    yield from _runs(text[longest or 1 :], preferred)


def _candidates(preferred: str | None) -> Iterator[str]:
    """Yield the fonts to try. An empty path is Pillow's own, which has little more than ASCII."""
    yield from [preferred, ""] if preferred else [""]
    yield from _installed()


@functools.cache
def _installed() -> list[str]:
    folders = (Path(os.path.expandvars(os.path.expanduser(folder))) for folder in _FOLDERS)
    files = [str(path) for folder in folders for path in folder.rglob("*.[otOT][tT][fcFC]")]
    return sorted(files, key=lambda f: (sum(word in Path(f).name.lower() for word in _STYLED), f))


@functools.lru_cache(65_536)
def _has(path: str, char: str) -> bool:
    with suppress(OSError, ValueError):  # not a font, or one of bitmaps
        font = _font(path, _PROBE_POINTS)
        return char == " " or _glyph(font, char) != _glyph(font, _NO_CHARACTER)
    return False


def _glyph(font: Font, char: str) -> tuple[object, ...]:
    mask = font.getmask(char)
    return mask.size, bytes(mask)


@functools.lru_cache(32)
def _font(path: str | None, points: int) -> Font:
    font = ImageFont.truetype(path, points) if path else ImageFont.load_default(points)
    assert isinstance(font, Font)
    return font
