"""Rendering of an audit as a self-contained HTML report."""

from collections.abc import Sequence
from pathlib import Path

from PIL import ImageOps

from pestzoo._utils.html import render_template, to_image_data_url
from pestzoo.auditing.findings import (
    Audit,
    AuditedImage,
    build_count_table,
    format_duplicate_heading,
    format_findings,
)
from pestzoo.data.decoding.images import load_image
from pestzoo.data.readers import Layout
from pestzoo.data.threads import map_with_prefetch

MAX_DISPLAYED_SETS = 500
MAX_IMAGES_PER_SET = 12
THUMBNAIL_SIDE = 192


def render_audit_report(audit: Audit, layout: Layout, workers: int | None) -> bytes:
    """Render the findings of an audit, with embedded thumbnails of its duplicates.

    Args:
        audit: The result to render.
        layout: The audited dataset, which provides the title and the root of the displayed paths.
        workers: The number of decoding threads, or None for the default.

    Returns:
        The UTF-8 content of the HTML file.
    """
    displayed_sets = [
        (duplicate_set, _select_displayed_images(duplicate_set["photos"]))
        for duplicate_set in audit["copies"][:MAX_DISPLAYED_SETS]
    ]
    paths = list({image["path"] for _, images in displayed_sets for image in images})
    thumbnail_urls = map_with_prefetch(_create_thumbnail_url, paths, workers)
    return render_template(
        "auditing/report.html",
        audit=audit,
        dataset_name=layout.name,
        findings=format_findings(audit),
        count_table=build_count_table(audit),
        displayed_sets=displayed_sets,
        thumbnail_urls=dict(zip(paths, thumbnail_urls, strict=True)),
        format_path=lambda path: layout.format_relative_path(Path(path)),
        format_heading=format_duplicate_heading,
    )


def _select_displayed_images(images: Sequence[AuditedImage]) -> list[AuditedImage]:
    """Select up to `MAX_IMAGES_PER_SET` of `images`, starting with one per split and label."""
    first_images = {(image["split"], image["label"]): image for image in reversed(images)}
    ranked = sorted(
        images, key=lambda image: image is not first_images[image["split"], image["label"]]
    )
    return ranked[:MAX_IMAGES_PER_SET]


def _create_thumbnail_url(path: str) -> str:
    image = load_image(path, min_decode_size=THUMBNAIL_SIDE)
    return to_image_data_url(ImageOps.contain(image, (THUMBNAIL_SIDE, THUMBNAIL_SIDE)))
