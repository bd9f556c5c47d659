"""The one image reader, and the crops that the model sees."""

import hashlib
from io import BytesIO
from pathlib import PurePosixPath

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from medvlfm.errors import BadSample

EXTENSIONS = {".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"}
FORMATS = {"JPEG": "jpg", "PNG": "png", "TIFF": "tiff", "BMP": "bmp", "WEBP": "webp"}
MOST_BYTES = 512 * 2**20
MOST_PIXELS = 80_000_000

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_image_name(path: str) -> bool:
    """Hidden files and folders, such as those that macOS adds to archives, are not the user's images."""
    name = PurePosixPath(path)
    return name.suffix.lower() in EXTENSIONS and not any(part.startswith(".") for part in name.parts)


def without_extension(name: str) -> str:
    suffix = PurePosixPath(name).suffix
    return name.removesuffix(suffix) if suffix.lower() in EXTENSIONS else name


def check_file_size(size: int, origin: str) -> None:
    if size > MOST_BYTES:
        raise BadSample(f"{origin} is larger than {MOST_BYTES // 2**20} MiB. Save a smaller copy.")


def decode_image(data: bytes, origin: str) -> tuple[Image.Image, str]:
    """An upright 8-bit image in mode L or RGB, and the extension that fits its bytes."""
    try:
        with Image.open(BytesIO(data), formats=list(FORMATS)) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.load()  # A truncated file passes `open` and `verify`.
            # Not `exif_transpose`: it rewrites all other tags too, and fails on a malformed one.
            turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            upright = image if turn is None else image.transpose(turn)
            # Cameras write JPEG files that Pillow calls MPO.
            return _to_8_bit(upright), FORMATS.get(image.format or "", "jpg")
    except Image.DecompressionBombError:
        raise BadSample(f"{origin} has more than {MOST_PIXELS:,} pixels. Save a smaller copy.") from None
    except Exception as error:  # Pillow's decoders report damage under many types.
        cause = f"not one of {', '.join(FORMATS)}" if isinstance(error, UnidentifiedImageError) else error
        raise BadSample(f"{origin} is damaged or not an image ({cause}). Replace the file.") from None


def _to_8_bit(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow would clip at 255, and the type's range would leave 12-bit data nearly black.
        values = np.ma.masked_invalid(np.asarray(image, dtype=np.float32))
        scaled = (values - values.min()) * (255 / (values.max() - values.min() or 1))
        return Image.fromarray(scaled.filled(0).round().astype(np.uint8))
    if image.has_transparency_data:
        black = Image.new("RGBA", image.size, "black")
        return Image.alpha_composite(black, image.convert("RGBA")).convert("RGB")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def pixel_hash(image: Image.Image) -> str:
    """Equal for equal pictures, whatever file format or mode holds them. Grey is a third of the bytes."""
    digest = hashlib.sha256(f"{image.width}x{image.height}".encode())
    digest.update((image if image.mode == "L" else image.convert("L")).tobytes())
    return digest.hexdigest()


def to_pixels(image: Image.Image, size: int) -> np.ndarray:
    """uint8 [size, size, 3]. The image is stretched: a centre crop would lose findings at its ends."""
    import torch  # Late, because `score` mostly reads no pixels.

    # Pillow's filter apart from rounding, and on colour several times faster.
    channels = torch.from_numpy(np.array(image)).view(1, image.height, image.width, -1).permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(channels, (size, size), mode="bicubic", antialias=True)
    return np.asarray(Image.fromarray(resized[0].permute(1, 2, 0).squeeze(2).numpy()).convert("RGB"))
