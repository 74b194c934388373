"""An encoded image in memory, such as an upload, as a frame."""

import io

import av
import numpy as np

from flowlane import BadInput, Frame, TooLarge
from flowlane_nodes.video.container import LARGEST_SIDE
from flowlane_nodes.video.frame import DecodedFrame

# Pillow's names, and FFmpeg's readers. Left to choose, FFmpeg would also follow playlists.
_READERS = {
    "JPEG": "jpeg_pipe",
    "PNG": "png_pipe",
    "WEBP": "webp_pipe",
    "BMP": "bmp_pipe",
    "TIFF": "tiff_pipe",
    "GIF": "gif",
}
_ROW_PADDING = 128
_JPEG_END = b"\xff\xd9"


def decode_image(data: bytes | bytearray | memoryview, max_pixels: int) -> Frame:
    """Decode an image with the decoder for image files, so that both give the same pixels."""
    kind, width, height, suits_ffmpeg = _header(data)
    if width * height > max_pixels or max(width, height) > LARGEST_SIDE:
        limit = f"{max_pixels:,} pixels, and {LARGEST_SIDE} a side"
        raise TooLarge(f"the image is {width}x{height}, and the limit is {limit}")
    if not suits_ffmpeg:
        return _by_pillow(data, kind)
    # In case FFmpeg reads another size from it than Pillow did.
    limit_given = {"max_pixels": str((width + _ROW_PADDING) * (height + _ROW_PADDING))}
    try:
        with av.open(io.BytesIO(data), "r", _READERS[kind], limit_given) as container:
            track = container.streams.video[0]
            track.thread_count = 1
            track.codec_context.options = limit_given
            picture = next(container.decode(track))
            return DecodedFrame(picture, float(track.sample_aspect_ratio or 1))
    except (av.FFmpegError, StopIteration, IndexError, AttributeError):
        raise BadInput(f"the {kind} image is damaged or cut off") from None


def _header(data: bytes | bytearray | memoryview) -> tuple[str, int, int, bool]:
    from PIL import Image

    if not data:
        raise BadInput("the image is empty")
    try:
        with Image.open(file := io.BytesIO(data), formats=list(_READERS)) as image:
            kind, size = "JPEG" if image.format == "MPO" else str(image.format), image.size
            # FFmpeg gives black for the first, and nothing for the second.
            is_odd_tiff = kind == "TIFF" and "jpeg" in image.info.get("compression", "")
            is_animation = kind == "WEBP" and getattr(image, "is_animated", False)
            is_cut_off = kind == "JPEG" and file.getvalue().rfind(_JPEG_END) < file.tell()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise TooLarge(f"the image has over {Image.MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception:  # Pillow's readers raise many kinds
        raise BadInput(f"it is not an image in any of {', '.join(_READERS)}") from None
    if is_cut_off:  # FFmpeg would paint the rest green
        raise BadInput("the JPEG image is cut off")
    return kind, *size, not (is_odd_tiff or is_animation)


def _by_pillow(data: bytes | bytearray | memoryview, kind: str) -> Frame:
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data), formats=[kind]) as image:
            return Frame(np.asarray(ImageOps.exif_transpose(image).convert("RGB")))
    except Exception:
        raise BadInput(f"the {kind} image is damaged or cut off") from None
