"""Render the docs' generated tables from the CSV files in benchmarks/results. Nothing is measured.

python -m benchmarks.update_docs
"""

from collections.abc import Callable
from pathlib import Path

from benchmarks import adaptation, crop_models, distillation, exported, pests
from benchmarks.accuracy import report as accuracy_report
from benchmarks.speed import report as speed_report
from benchmarks.tables import update_page

TABLE_RENDERERS: dict[Path, Callable[..., str]] = {
    accuracy_report.PAGE: accuracy_report.render_table,
    speed_report.PAGE: speed_report.render_table,
    distillation.PAGE: distillation.render_table,
    exported.PAGE: exported.render_table,
    crop_models.PAGE: crop_models.render_table,
    adaptation.PAGE: adaptation.render_table,
}
TABLE_RENDERERS |= dict.fromkeys(pests.PAGES, pests.render_table)

if __name__ == "__main__":
    for page, render_table in TABLE_RENDERERS.items():
        update_page(page, render_table)
