"""Decoding of images to upright 8-bit sRGB."""
