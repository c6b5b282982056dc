"""The runs of `test_distributed`, all in one launch, since a launch takes long."""

import atexit
import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

import pestzoo
from pestzoo import cli
from pestzoo.training.trainer import Trainer
from tests.support import DETERMINISTIC_OPTIONS, train_tiny
from tests.training.support import RESUME_OPTIONS, cache_data_inspection, interrupt_run

if __name__ == "__main__":
    cache_data_inspection().start()
    data, root = Path(sys.argv[1]), Path(sys.argv[2])
    report = {"accessed_paths": []}

    def handle_audit_event(event, arguments):
        path = arguments[0] if event in ("open", "os.rename", "os.remove", "os.mkdir") else None
        if isinstance(path, str | Path) and Path(path).is_relative_to(root):
            report["accessed_paths"].append(str(path))

    @atexit.register  # It is registered before any run, so it is called after their handlers.
    def write_report():
        report["has_process_group"] = distributed.is_initialized()
        report["ddp_count"] = sum(type(x) is DistributedDataParallel for x in gc.get_objects())
        (root.parent / f"{os.environ['RANK']}.json").write_text(json.dumps(report), "utf-8")

    sys.addaudithook(handle_audit_event)
    train_tiny(data, root / "plain", accumulate=2, **DETERMINISTIC_OPTIONS)
    train_tiny(data, root / "probe", model=f"local-dir:{root.parent}/ensemble", lr=1e-3)
    train_tiny(
        data, root / "student", teacher=root.parent / "teacher", lr=1e-3, **DETERMINISTIC_OPTIONS
    )
    report["history"] = train_tiny(data, root / "uninterrupted", **RESUME_OPTIONS).history
    pestzoo.finetune(data, out=interrupt_run(data, root / "resumed"), resume=True)

    # A Mock would keep the trainer, and with it gloo's threads, alive until the process exits.
    def record_batches(trainer, epoch, _):
        steps = trainer.loader.sampler.iter_steps(epoch)
        report["balanced_steps"] = [step.micro_batches for step in steps]
        return 1.0

    with mock.patch.object(Trainer, "train_epoch", record_batches):
        train_tiny(data, root / "balanced", sampler="class-balanced")

    # With one validation image, rank 1 has an empty shard.
    command = ["train", str(root.parent / "one_val_image"), "--out", str(root / "cli")]
    command += ["--model", "am_msff_mnv3", "--epochs", "1", "--img-size", "32"]
    report["exit_statuses"] = [cli.main(command), cli.main(command)]
    try:
        train_tiny(data, root / "diverged", lr=1e30)
    except pestzoo.PestzooError as error:
        report["divergence_error"] = type(error).__name__
