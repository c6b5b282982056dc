"""Decoding of 16-bit files. The tests encode them, since Pillow cannot write 16-bit color."""

import io
import struct
import zlib
from functools import partial

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from pestzoo import PhotoError
from pestzoo.data.decoding.images import load_image


def encode_png(samples, significant_bits=None):
    height, width, channel_count = samples.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, 16, color_type)]
    if significant_bits:
        chunks.append(b"sBIT" + bytes([significant_bits] * channel_count))
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    chunks += [b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks
    )


def encode_tiff(samples, byte_order="<", is_compressed=False, extra_tags=(), data=None):
    height, width, channel_count = samples.shape
    data = data or samples.astype(f"{byte_order}u2").tobytes()
    data = zlib.compress(data) if is_compressed else data
    tags = {256: width, 257: height, 258: 16, 259: 8 if is_compressed else 1, 273: 8}
    tags |= {262: 1 if channel_count == 1 else 2, 277: channel_count, 279: len(data)}
    tags |= dict(extra_tags)
    entries = [struct.pack(f"{byte_order}HHIH2x", tag, 3, 1, tags[tag]) for tag in sorted(tags)]
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(
        f"{byte_order}HI", 42, 8 + len(data)
    )
    return header + data + struct.pack(f"{byte_order}H", len(tags)) + b"".join(entries) + bytes(4)


def encode_ppm(samples, max_value=65535):
    height, width, channel_count = samples.shape
    header = f"P{5 if channel_count == 1 else 6} {width} {height} {max_value}\n"
    return header.encode() + samples.astype(">u2").tobytes()


ENCODERS = {
    "PNG": encode_png,
    "TIFF": encode_tiff,
    "big-endian TIFF": partial(encode_tiff, byte_order=">"),
    "compressed TIFF": partial(encode_tiff, is_compressed=True),
    "compressed big-endian TIFF": partial(encode_tiff, byte_order=">", is_compressed=True),
    "PPM": encode_ppm,
}


def create_samples(bits, channel_count):
    return np.random.default_rng(0).integers(2**bits, size=(300, 6, channel_count))


def assert_decodes_to(content, samples, bits):
    expected = np.broadcast_to(samples * 255 / (2**bits - 1), (*samples.shape[:2], 3))
    image = Image.open(io.BytesIO(content))
    # The Pillow image is passed twice, to check that the first call does not modify it.
    for source in (content, image, image):
        np.testing.assert_allclose(load_image(source), expected, atol=1)


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_load_image_infers_the_bit_depth_of_an_untagged_file(bits, channel_count, encode):
    samples = create_samples(bits, channel_count)
    assert_decodes_to(encode(samples), samples, bits)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bits", [12, 14, 16])
def test_load_image_keeps_a_dark_image_dark_if_tags_give_its_depth(bits, channel_count):
    samples = create_samples(bits - 2, channel_count)
    assert_decodes_to(encode_png(samples, significant_bits=bits), samples, bits)
    if bits < 16:
        assert_decodes_to(encode_tiff(samples, extra_tags={281: 2**bits - 1}), samples, bits)
        assert_decodes_to(encode_ppm(samples, max_value=2**bits - 1), samples, bits)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_load_image_does_not_scale_full_range_samples_again(channel_count):
    shifted_samples = create_samples(7, channel_count) << 6
    assert_decodes_to(encode_png(shifted_samples, significant_bits=10), shifted_samples, 16)
    assert_decodes_to(encode_png(shifted_samples), shifted_samples, 16)
    widened_samples = create_samples(5, channel_count) * 257
    assert_decodes_to(encode_png(widened_samples), widened_samples, 16)


@pytest.mark.parametrize("alpha", [1023, 65535])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_load_image_keeps_a_10_bit_image_opaque(channel_count, alpha):
    samples = create_samples(10, channel_count)
    with_alpha = np.pad(samples, [(0, 0), (0, 0), (0, 1)], constant_values=alpha)
    assert_decodes_to(encode_png(with_alpha), samples, 10)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_load_image_rotates_a_10_bit_tiff_once(channel_count):
    samples = create_samples(10, channel_count)
    assert_decodes_to(encode_tiff(samples, extra_tags={274: 6}), np.rot90(samples, -1), 10)


def encode_packed_tiff(samples, bits):
    bit_string = "".join(f"{sample:0{bits}b}" for sample in samples.flat)
    data = int(bit_string, 2).to_bytes(len(bit_string) // 8)
    return encode_tiff(samples, extra_tags={258: bits}, data=data)


def test_load_image_scales_a_packed_12_bit_tiff():
    samples = create_samples(10, 1)
    assert_decodes_to(encode_packed_tiff(samples, 12), samples, 12)


@pytest.mark.parametrize(("bits", "channel_count"), [(10, 1), (14, 1), (12, 3)])
def test_load_image_rejects_other_packed_tiffs_and_names_their_depth(bits, channel_count):
    with pytest.raises(PhotoError, match=f"packed {bits}-bit samples"):
        load_image(encode_packed_tiff(create_samples(bits, channel_count), bits))


def test_load_image_ignores_the_default_max_sample_value():
    samples = create_samples(10, 1)
    assert_decodes_to(encode_tiff(samples, extra_tags={281: 65535}), samples, 10)


def test_load_image_keeps_a_dark_image_with_a_color_space_dark():
    samples, metadata = create_samples(12, 1), PngImagePlugin.PngInfo()
    metadata.add(b"sRGB", b"\0")
    image = Image.fromarray(samples[..., 0].astype(np.uint16))
    image.save(file := io.BytesIO(), "PNG", pnginfo=metadata)
    assert_decodes_to(file.getvalue(), samples, 16)
