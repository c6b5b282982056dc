"""Minimal ICC profiles for tests, built from the published primaries of each color space."""

import struct

# Primaries are the XYZ coordinates of red, green and blue under D50, the ICC's illuminant.
SRGB_PRIMARIES = [(0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)]
# The primaries and the gamma of each wide-gamut color space.
COLOR_SPACES = {
    "Display P3": (
        [(0.5151, 0.2412, -0.001), (0.292, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)],
        2.2,
    ),
    "Adobe RGB": (
        [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)],
        2.2,
    ),
    "ProPhoto": ([(0.7977, 0.288, 0.0), (0.1352, 0.7119, 0.0), (0.0313, 0.0001, 0.8249)], 1.8),
}


def create_icc_profile(primaries, gamma):
    """Return the bytes of a matrix-based ICC profile with three XYZ `primaries` and a `gamma`."""

    def encode_xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * value) for value in values))

    curve = b"curv\0\0\0\0" + struct.pack(">IH6x", 1, round(256 * gamma))
    tags = {b"wtpt": encode_xyz((0.9642, 1, 0.8249))}
    for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {channel + b"XYZ": encode_xyz(primary), channel + b"TRC": curve}
    data_offset = 132 + 12 * len(tags)
    tag_table = b"".join(
        struct.pack(">4sII", tag, data_offset + 20 * index, 20) for index, tag in enumerate(tags)
    )
    header = struct.pack(
        ">I4xI12s12x4s88xI", data_offset + 140, 2 << 24, b"mntrRGB XYZ ", b"acsp", 7
    )
    return header + tag_table + b"".join(tags.values())
