"""The `audit` and `eval` commands."""

import json
from pathlib import Path
from typing import Any

import pestzoo
from pestzoo._utils.logging import log_info
from pestzoo._utils.text import escape_control_characters
from pestzoo.auditing.findings import MAX_LISTED_SETS, format_audit_lines
from pestzoo.cli.options import JsonFlag, inherit_options, parse_columns_option, require_data_paths
from pestzoo.metrics import Metrics

PRINTED_METRICS = (
    *Metrics.__annotations__,
    "top5_accuracy",
    "calibration_error",
    "answered",
    "answered_accuracy",
)


@inherit_options(pestzoo.audit)
def audit(*data: Path, as_json: JsonFlag = False, **options: Any) -> None:
    """Check a dataset for unreadable images, duplicates, leaks, label conflicts and shortcuts."""
    result = pestzoo.audit(require_data_paths(data), **parse_columns_option(options))
    if as_json:
        print(json.dumps(result))
    else:
        for line in format_audit_lines(result):
            print(escape_control_characters(line))
        if len(result["copies"]) > MAX_LISTED_SETS:
            log_info(f"The first {MAX_LISTED_SETS} sets are listed above, and --json lists all.")
    if report_path := options.get("report"):
        log_info(f"Wrote {report_path}.")
    elif result["copies"]:
        log_info("To see the duplicates side by side, add --report FILE.html.")


@inherit_options(pestzoo.evaluate)
def evaluate(model: str, /, *data: Path, as_json: JsonFlag = False, **options: Any) -> None:
    """Evaluate a trained model on labeled images."""
    result: Any = pestzoo.evaluate(model, require_data_paths(data), **parse_columns_option(options))
    if report_path := options.get("report"):
        log_info(f"Wrote {report_path}.")
    if as_json:
        log_info(result["summary"])
        print(json.dumps(result))
        return
    print(escape_control_characters(result["summary"]))
    for name in PRINTED_METRICS:
        if result[name] is not None:
            line = f"{name:18}{result[name]:8.2%}"
            if name == "accuracy":
                line += "  (95% interval: {:.1%} to {:.1%})".format(*result["accuracy_interval"])
            print(line)
    for label, abstention in result["strangers"].items():
        line = f"unsure of {abstention['unsure']:7.2%} of {abstention['photos']:5} {label}"
        print(escape_control_characters(line))
