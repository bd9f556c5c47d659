import io

import numpy as np
import pytest
from PIL import Image

from medvlfm.data.images import decode_image, pixel_hash
from medvlfm.errors import UserError
from tests.support import image_bytes


def through(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return decode_image(buffer.getvalue(), "image")[0]


@pytest.mark.parametrize(("dtype", "top", "format"), [("uint16", 4080, "PNG"), ("float32", 1, "TIFF")])
def test_deep_images_keep_their_contrast(dtype, top, format):
    ramp = np.linspace(0, top, 256).astype(dtype)[None]
    assert np.asarray(through(Image.fromarray(ramp), format))[0].tolist() == list(range(256))


def test_a_constant_deep_image_is_black():
    assert not np.asarray(through(Image.fromarray(np.full((4, 4), 900, "uint16")), "PNG")).any()


def test_hidden_colours_stay_hidden():
    assert through(Image.new("RGBA", (2, 2), (255, 0, 0, 0)), "PNG").getpixel((0, 0)) == (0, 0, 0)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert through(Image.new("L", (40, 20)), "JPEG", exif=exif).size == (20, 40)


def test_the_hash_follows_pixels_and_not_their_format():
    grey = Image.linear_gradient("L")
    assert pixel_hash(through(grey, "PNG")) == pixel_hash(through(grey.convert("RGB"), "TIFF"))
    assert pixel_hash(grey) != pixel_hash(grey.rotate(90))


@pytest.mark.parametrize(
    "data", [b"", b"<html>", image_bytes(0)[:-200], image_bytes(0, "PNG")[:200]], ids=len
)
def test_damage_is_named(data):
    with pytest.raises(UserError, match=r"scan.jpg is damaged.*Replace"):
        decode_image(data, "scan.jpg")


def test_a_huge_image_is_refused_before_it_is_decoded():
    with pytest.raises(UserError, match="more than 80,000,000 pixels"):
        through(Image.new("1", (9000, 9000)), "PNG")
