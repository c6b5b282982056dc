"""Image decoding and the search for image files."""

import base64
import io
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps

from pestzoo import PhotoError
from pestzoo.data.decoding import color, images
from pestzoo.data.decoding.images import load_image
from pestzoo.data.files import find_images
from pestzoo.data.threads import MemoryBudget
from tests.profiles import COLOR_SPACES, SRGB_PRIMARIES, create_icc_profile
from tests.support import create_empty_files, make_noisy_image, make_textured_image

PIXELS = make_noisy_image((200, 100, 30))
# A 64×96 image, red above blue. It is stored rotated by 90°, as a phone would store it.
HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAaFtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAADRpbG9jAAAAAERAAAIAAQAAAAABxQABAAAAAAAAAIMAAgAAAAACSAABAAAAAAAAACQAAAA4aWluZgAAAAAA"
    "AgAAABVpbmZlAgAAAAABAABodmMxAAAAABVpbmZlAgAAAQACAABFeGlmAAAAAA5waXRtAAAAAAABAAAA4GlwcnAAAADA"
    "aXBjbwAAAHhodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADwNgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQAr"
    "QgEBA3AAAAMAkAAAAwAAAwAeoDCBBZbqSSmubgIaDAgAAAMAyAAAAwAIQGIAAQAHRAHBcrAiQAAAABNjb2xybmNseAAB"
    "AA0ABoAAAAAUaXNwZQAAAAAAAABgAAAAQAAAABBwaXhpAAAAAAMICAgAAAAJaXJvdAMAAAAYaXBtYQAAAAAAAAABAAEF"
    "gQIDBIUAAAAaaXJlZgAAAAAAAAAOY2RzYwACAAEAAQAAAK9tZGF0AAAAfygBrwng4wucuq///jSf//39B5D9gmOkglP/"
    "6adp38Bvv/9VgrpbTP6HCzNZ13oXr6EcEL3dK5WQdytgNQQpM0/RFCS8wZr9PNXM7GfaLAAmLc/+BXvBV/mHMbOboRQ0"
    "cTUqqFGdc2xiJ+/JmOFfm2dnyHr+/Xkfnon03XTzk+AAAAAGRXhpZgAATU0AKgAAAAgAAQESAAMAAAABAAYAAAAAAAA="
)
JPEG_VARIANTS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restart markers": {"restart_marker_rows": 1},
    "no chroma subsampling": {"subsampling": 0, "quality": 95},
}
# Each function replaces the end of a valid JPEG file, whose last two bytes are the end marker.
CORRUPT_ENDINGS = {
    "no marker": lambda content: content[:-2],
    "partial marker": lambda content: content[:-1],
    "35 bytes missing": lambda content: content[:-35],
    "zero padding": lambda content: content[:-2] + bytes(5000),
    "phone trailer": lambda content: content[:-2] + b"\0\0\x01\x0aImage_UTC_Data\xff\x02SEFT",
    "appended video": lambda content: content[:-2] + np.random.default_rng(0).bytes(20_000),
    "appended preview": lambda content: content[:-2] + encode_image(make_textured_image(1), "JPEG"),
}


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@cache
def encode_large_jpeg(variant, mode="RGB", **options):
    image = make_textured_image(0).resize((640, 480)).convert(mode)
    return encode_image(image, "JPEG", **JPEG_VARIANTS[variant] | options)


def encode_orientation(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def encode_exif(*tags):
    """Encode `tags` without validation. Each is (ID, field type, count, up to 4 value bytes)."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in sorted(tags))
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)


def test_load_image_gives_the_same_pixels_for_every_source_type(tmp_path):
    image, path = Image.fromarray(PIXELS), tmp_path / "really a PNG.JPG"
    path.write_bytes(encode_image(image, "PNG"))
    webp = encode_image(image, "WEBP", lossless=True)
    for source in (path, str(path), path.read_bytes(), webp, image, image.convert("RGBA"), PIXELS):
        assert np.array_equal(load_image(source), PIXELS)
    assert np.array_equal(load_image(PIXELS[..., ::-1], bgr=True), PIXELS)
    assert np.array_equal(load_image(path, bgr=True), PIXELS)


@pytest.mark.parametrize(
    ("image", "image_format", "expected"),
    [
        (Image.new("L", (4, 4), 77), "PNG", (77, 77, 77)),
        (Image.new("I;16", (4, 4), 77 * 257), "PNG", (77, 77, 77)),
        (Image.new("I;16", (4, 4), 77 * 257), "PPM", (77, 77, 77)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "PNG", (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", (255, 0, 0)),
        (Image.new("P", (4, 4), (10, 200, 30)), "GIF", (10, 200, 30)),
    ],
)
def test_load_image_converts_other_modes_to_rgb(image, image_format, expected):
    assert load_image(encode_image(image, image_format)).getpixel((0, 0)) == expected


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"plain text",
        encode_image(Image.fromarray(PIXELS), "JPEG")[:900],
        encode_image(Image.fromarray(PIXELS), "EPS"),
        encode_image(Image.new("F", (4, 4), 0.5), "TIFF"),
        encode_image(Image.new("I", (4, 4), 200), "TIFF"),
        None,
    ],
    ids=["empty", "text", "truncated JPEG", "PostScript", "float", "32-bit", "missing"],
)
def test_load_image_error_names_the_unreadable_file(content, tmp_path):
    if content is not None:
        (tmp_path / "leaf.jpg").write_bytes(content)
    with pytest.raises(PhotoError, match=r"Cannot read .*leaf\.jpg: \w"):
        load_image(tmp_path / "leaf.jpg")


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        (PIXELS / 255, "got float64"),
        (PIXELS.transpose(2, 0, 1), r"\(3, 40, 48\)"),
        (PIXELS[:0], r"\(0, 48, 3\)"),
        (7, "not int"),
        (None, "not NoneType"),
    ],
)
def test_load_image_rejects_invalid_types_and_arrays(source, expected_message):
    with pytest.raises(PhotoError, match=expected_message):
        load_image(source)


def test_find_images_skips_system_files_and_symlink_cycles(tmp_path):
    expected = ["a/deep/x.HEIC", "a/y.JPG", "b.png"]
    ignored = ["a/._y.JPG", "__MACOSX/y.jpg", ".ipynb_checkpoints/y.jpg", "Thumbs.db"]
    create_empty_files(tmp_path, *expected, *ignored)
    (tmp_path / "a/deep/up").symlink_to(tmp_path)
    assert list(find_images(tmp_path)) == [tmp_path / name for name in expected]


def test_find_images_checks_headers_for_unknown_suffixes_except_camera_raw(tmp_path):
    for name, image_format in [("a", "JPEG"), ("b.jpg_large", "PNG"), ("c.NEF", "TIFF")]:
        (tmp_path / name).write_bytes(encode_image(Image.fromarray(PIXELS), image_format))
    (tmp_path / "notes.docx").write_bytes(b"PK")
    assert [path.name for path in find_images(tmp_path)] == ["a", "b.jpg_large"]


def test_load_image_rotates_a_heic_image_once():
    image = load_image(HEIC)
    assert image.size == (64, 96)
    assert image.getpixel((30, 10)) == pytest.approx((200, 40, 40), abs=6)
    assert image.getpixel((30, 80)) == pytest.approx((40, 40, 200), abs=6)


def test_predict_without_the_heic_extra_names_it_and_continues(
    shared_run, command, tmp_path, monkeypatch
):
    (tmp_path / "leaf.heic").write_bytes(HEIC)
    make_textured_image(0).save(tmp_path / "leaf.jpg")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    _, stdout, stderr = command("predict", shared_run, tmp_path)
    assert stdout.count("leaf.jpg") == 1
    error_line, _summary = stderr.splitlines()
    assert "leaf.heic: HEIC needs the [heic] extra, whose wheels hold GPL code" in error_line


def test_load_image_overrides_and_restores_global_pillow_settings(monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    content = encode_image(Image.fromarray(PIXELS), "JPEG")
    assert load_image(content).size == (48, 40)
    for min_decode_size in (None, 8):
        with pytest.raises(PhotoError, match="truncated"):
            load_image(content[:900], min_decode_size=min_decode_size)
    assert (ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS) == (True, 10)


def test_load_image_reads_200_megapixels_without_a_warning(recwarn):
    content = encode_image(Image.new("L", (16320, 12240), 77), "JPEG")
    assert load_image(content, min_decode_size=256).getpixel((5, 5)) == (77, 77, 77)
    assert not recwarn


# Pillow warns of an image between one and two times its limit, before pestzoo rejects it.
@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [16000, 60000])
def test_load_image_rejects_over_250_megapixels_from_the_header(side):
    content = encode_image(Image.new("L", (8, 8)), "JPEG")
    original_header, oversized_header = (struct.pack(">BHHB", 8, n, n, 1) for n in (8, side))
    with pytest.raises(PhotoError, match="250 megapixels"):
        load_image(content.replace(original_header, oversized_header))


@pytest.mark.parametrize("ending", CORRUPT_ENDINGS)
@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_load_image_repairs_a_jpeg_with_a_corrupt_ending(variant, ending, tmp_path):
    content, path = encode_large_jpeg(variant, exif=encode_orientation(3)), tmp_path / "trap.jpg"
    path.write_bytes(CORRUPT_ENDINGS[ending](content))
    expected = np.rot90(Image.open(io.BytesIO(content)), 2)
    # The orientation is a 180° rotation, so the rows that are missing end up at the top.
    first_row = 18 if ending == "35 bytes missing" else 0
    for source in (path, Image.open(path), Image.open(io.BytesIO(path.read_bytes()))):
        assert np.array_equal(np.asarray(load_image(source))[first_row:], expected[first_row:])
    assert load_image(path, min_decode_size=50).size == (80, 60)


@pytest.mark.parametrize(
    "padding", [b"", bytes(50_000), b"\xff" * 50_000], ids=["unpadded", "0x00", "0xff"]
)
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("variant", JPEG_VARIANTS)
def test_load_image_rejects_a_truncated_jpeg(variant, mode, padding):
    content = encode_large_jpeg(variant, mode, quality=95)
    for fraction in (0.01, 0.2, 0.5) if variant == "progressive" else (0.01, 0.5, 0.9):
        truncated = content[: int(fraction * len(content))] + padding
        for min_decode_size in (None, 50):
            with pytest.raises(PhotoError):
                load_image(truncated, min_decode_size=min_decode_size)


def test_load_image_accepts_a_complete_zero_padded_jpeg_with_gray_bottom_rows():
    image = make_textured_image(0)
    image.paste((128, 128, 128), (0, 80, 160, 120))
    content = encode_image(image, "JPEG")
    assert np.array_equal(load_image(content + bytes(500)), Image.open(io.BytesIO(content)))


def test_load_image_applies_exif_orientation_to_bytes_and_pillow_images():
    content = encode_image(Image.fromarray(PIXELS), "PNG", exif=encode_orientation(6))
    for source in (content, Image.open(io.BytesIO(content))):
        assert np.array_equal(load_image(source), np.rot90(PIXELS, -1))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_image_applies_each_exif_orientation_once(orientation, image_format):
    exif = encode_orientation(orientation)
    content = encode_image(Image.fromarray(PIXELS), image_format, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert np.array_equal(load_image(load_image(content)), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_load_image_applies_the_orientation_despite_a_malformed_exif_tag(image_format):
    image, tags = Image.fromarray(PIXELS), ExifTags.Base
    expected = np.rot90(load_image(encode_image(image, image_format)), -1)
    valid_tags = (tags.Orientation, 3, 1, b"\6"), (tags.ResolutionUnit, 3, 1, b"\2")
    for tag in (tags.Make, tags.XResolution, tags.ExifOffset, tags.GPSInfo):
        for field_type in range(14):
            exif = encode_exif(*valid_tags, (tag, field_type, 1, b"7"))
            content = encode_image(image, image_format, exif=exif)
            assert np.array_equal(load_image(content), expected)
    ascii_orientation = encode_exif((tags.Orientation, 2, 2, b"6"))
    content = encode_image(image, image_format, exif=ascii_orientation)
    assert np.array_equal(load_image(content), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "corrupt_exif", [b"text", b"II*\0\xff\xff\xff\xff", b"II*\0", b"MM\0*\0\0\0\x08\xff"]
)
def test_load_image_ignores_corrupt_exif_data(image_format, corrupt_exif):
    image = Image.fromarray(PIXELS)
    content = encode_image(image, image_format, exif=b"Exif\0\0" + corrupt_exif)
    assert np.array_equal(load_image(content), load_image(encode_image(image, image_format)))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("color_space", COLOR_SPACES)
def test_load_image_converts_a_wide_gamut_color_space_to_srgb(color_space, image_format):
    (primaries, gamma), expected = COLOR_SPACES[color_space], np.asarray(make_textured_image(0))
    linear_srgb = ((expected / 255 + 0.055) / 1.055) ** 2.4
    linear_wide_gamut = linear_srgb @ SRGB_PRIMARIES @ np.linalg.inv(primaries)
    stored = Image.fromarray((255 * linear_wide_gamut ** (1 / gamma)).round().astype(np.uint8))
    profile = create_icc_profile(primaries, gamma)
    content = encode_image(stored, image_format, icc_profile=profile, lossless=True, method=0)
    assert abs(np.asarray(stored, int) - expected).mean() > 3
    for source in (content, Image.open(io.BytesIO(content)), load_image(content)):
        assert abs(np.asarray(load_image(source), int) - expected).mean() < 0.7
    downscaled = np.asarray(load_image(content, min_decode_size=60), int)
    assert abs(downscaled - make_textured_image(0).reduce(2)).mean() < 0.7


@pytest.mark.parametrize(
    ("mode", "profile"),
    [("RGB", b"text" * 99), ("L", create_icc_profile(*COLOR_SPACES["ProPhoto"]))],
    ids=["corrupt", "RGB profile for grayscale"],
)
def test_load_image_ignores_an_unusable_icc_profile(mode, profile):
    image = make_textured_image(0).convert(mode)
    content = encode_image(image, "PNG", icc_profile=profile)
    assert np.array_equal(load_image(content), image.convert("RGB"))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "LA"])
def test_load_image_in_strips_matches_downscaling_the_whole_image(mode, monkeypatch):
    image = make_textured_image(0).crop((0, 0, 157, 119))
    image.putalpha(make_textured_image(1).crop((0, 0, 157, 119)).convert("L"))
    image = image.convert(mode)
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    monkeypatch.setattr(color, "STRIP_PIXELS", 4000)
    actual = load_image(encode_image(image, "PNG"), min_decode_size=39)
    assert np.array_equal(actual, expected.convert("RGB").reduce(3))


@pytest.mark.parametrize(("budget_in_images", "expected_concurrency"), [(2.5, 2), (0.5, 1)])
def test_memory_budget_limits_concurrent_decodes(
    budget_in_images, expected_concurrency, monkeypatch
):
    active_threads, concurrency_samples = set(), []

    def convert_and_record_concurrency(image, shrink_factor):
        active_threads.add(threading.get_ident())
        time.sleep(0.02)
        concurrency_samples.append(len(active_threads))
        active_threads.remove(threading.get_ident())
        return color.convert_to_upright_srgb(image, shrink_factor)

    budget = MemoryBudget(int(budget_in_images * 160 * 120 * 4))
    monkeypatch.setattr(images, "convert_to_upright_srgb", convert_and_record_concurrency)
    monkeypatch.setattr(images, "_MEMORY_BUDGET", budget)
    sources = [encode_image(make_textured_image(0), "PNG")] * 16
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda source: load_image(source, min_decode_size=30), sources))
    assert (len(concurrency_samples), max(concurrency_samples)) == (16, expected_concurrency)
