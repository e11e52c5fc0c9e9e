import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from safedist import SafedistError
from safedist.tasks._images import MAX_PIXELS, image_size, read_raw, read_rgb

RGB = np.random.default_rng(0).integers(0, 256, (6, 10, 3), dtype=np.uint8)
GREY = RGB[..., 0]
# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def in_colour(grey):
    return np.dstack([grey] * 3)


def palette_image():
    image = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("image", "file_format", "expected"),
    [
        pytest.param(Image.fromarray(GREY), "PNG", in_colour(GREY), id="grey"),
        pytest.param(Image.fromarray(GREY).convert("LA"), "PNG", in_colour(GREY), id="grey-alpha"),
        pytest.param(Image.fromarray(GREY.astype(np.uint16) * 257), "PNG", in_colour(GREY), id="16-bit"),
        pytest.param(Image.fromarray(GREY.astype(np.uint16) * 257), "TIFF", in_colour(GREY), id="16-bit-tiff"),
        pytest.param(Image.fromarray(GREY > 127), "PNG", in_colour((GREY > 127) * 255), id="1-bit"),
        pytest.param(palette_image(), "PNG", RGB, id="palette"),
        pytest.param(palette_image(), "GIF", RGB, id="gif"),
        pytest.param(Image.fromarray(RGB).convert("RGBA"), "PNG", RGB, id="rgba"),
        pytest.param(Image.fromarray(RGB).convert("CMYK"), "TIFF", RGB, id="cmyk"),
        pytest.param(Image.fromarray(RGB), "BMP", RGB, id="bmp"),
    ],
)
def test_every_mode_gives_its_colours_whatever_the_extension(tmp_path, image, file_format, expected):
    image.save(tmp_path / "photo.JPG", file_format)
    np.testing.assert_array_equal(read_rgb(tmp_path / "photo.JPG"), expected)


def test_cmyk_jpeg_is_not_inverted(tmp_path):
    Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK").save(tmp_path / "print.jpg", quality=100)
    assert read_rgb(tmp_path / "print.jpg").getpixel((8, 8)) == pytest.approx((200, 40, 90), abs=2)


@pytest.mark.parametrize("orientation", [1, 6])
def test_transparent_pixels_are_white(tmp_path, orientation):
    Image.new("RGBA", (2, 2), (10, 20, 30, 0)).save(tmp_path / "alpha.png", exif=exif_of(orientation))
    Image.new("P", (2, 2), 0).save(tmp_path / "palette.png", transparency=0, exif=exif_of(orientation))
    for name in ("alpha.png", "palette.png"):
        assert read_rgb(tmp_path / name).getpixel((0, 0)) == (255, 255, 255)


def exif_of(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", ["png", "tif", "webp", "jpg"])
@pytest.mark.parametrize("upright", [RGB, GREY], ids=["rgb", "grey"])
def test_turned_image_is_read_upright(tmp_path, orientation, suffix, upright):
    path = tmp_path / f"turned.{suffix}"
    options = {"lossless": True} if suffix == "webp" else {"quality": 100, "subsampling": 0} if suffix == "jpg" else {}
    Image.fromarray(STORED[orientation](upright)).save(path, exif=exif_of(orientation), **options)
    assert image_size(path) == (10, 6)
    expected = upright if upright.ndim == 3 else in_colour(upright)
    np.testing.assert_allclose(np.asarray(read_rgb(path), int), expected, atol=4 if suffix == "jpg" else 0)


def test_size_of_a_png_needs_no_decoding(tmp_path, monkeypatch):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda self: pytest.fail("the pixels were decoded"))
    assert image_size(tmp_path / "a.png") == (10, 6)


def test_raw_values_of_depth_and_label_maps_are_kept(tmp_path):
    depth = GREY.astype(np.uint16) * 200 + 1
    Image.fromarray(depth).save(tmp_path / "depth.png")
    palette_image().save(tmp_path / "labels.png")
    np.testing.assert_array_equal(read_raw(tmp_path / "depth.png"), depth)
    np.testing.assert_array_equal(read_raw(tmp_path / "labels.png"), np.arange(60).reshape(6, 10))


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp", "gif"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.6])
def test_truncated_image_is_named(tmp_path, suffix, kept):
    path = tmp_path / f"cut.{suffix}"
    Image.fromarray(RGB).resize((64, 64)).save(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(SafedistError, match=rf"cut\.{suffix}.*Replace or remove"):
        read_rgb(path)


def test_missing_image_is_named(tmp_path):
    with pytest.raises(SafedistError, match=r"gone\.png"):
        read_rgb(tmp_path / "gone.png")


def test_floating_point_image_is_refused_rather_than_read_as_black(tmp_path):
    Image.fromarray(GREY.astype(np.float32) / 255).save(tmp_path / "float.tif")
    with pytest.raises(SafedistError, match=r"float\.tif has floating-point"):
        read_rgb(tmp_path / "float.tif")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("times", [1, 2, 100])
@pytest.mark.parametrize("read", [image_size, read_raw, read_rgb])
def test_image_over_the_pixel_limit_is_refused_from_its_header(tmp_path, read, times):
    (tmp_path / "huge.pgm").write_text(f"P5 10000 {times * MAX_PIXELS // 10000 + 1} 255\n")
    with pytest.raises(SafedistError, match=r"huge\.pgm has more than 80,000,000 pixels"):
        read(tmp_path / "huge.pgm")


def test_image_at_the_pixel_limit_is_accepted(tmp_path):
    (tmp_path / "large.pgm").write_text("P5 10000 8000 255\n")
    assert image_size(tmp_path / "large.pgm") == (10000, 8000)
