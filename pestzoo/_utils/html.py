"""Self-contained HTML pages, with escaped text and embedded images."""

import base64
import io
from importlib.resources import files

from PIL import Image


def render_template(template_path: str, **values: object) -> bytes:
    """Render a Jinja template with autoescaping, and return it encoded as UTF-8.

    Args:
        template_path: The template's path relative to the `pestzoo` package.
        **values: The template's variables.
    """
    from jinja2 import Template

    source = files("pestzoo").joinpath(template_path).read_text("utf-8")
    return Template(source, autoescape=True).render(values).encode("utf-8", "backslashreplace")


def to_data_url(content: bytes, image_type: str) -> str:
    """Return `content` as a base64 data URL of the media type `image/<image_type>`."""
    return f"data:image/{image_type};base64,{base64.b64encode(content).decode()}"


def to_image_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG data URL without its metadata, which may include GPS coordinates."""
    # `ImageOps.contain` rounds the short side of a very elongated image down to 0.
    canvas = Image.new("RGB", (max(1, image.width), max(1, image.height)))
    canvas.paste(image)
    canvas.save(file := io.BytesIO(), "JPEG")
    return to_data_url(file.getvalue(), "jpeg")
