"""Kills a run with SIGKILL at each optimizer step and file operation in turn, and resumes it.

It prints the kind of each kill point. The runs are forked, which saves importing torch for each.
"""

import gc
import itertools
import os
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

import pestzoo
from tests.support import read_csv, train_tiny
from tests.training.support import cache_data_inspection


def run_forked(function):
    """Call `function` in a child process, and return whether that process was killed."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def train(data, directory, has_state_dir):
    state_dir = directory / "state" if has_state_dir else None
    train_tiny(data, directory / "run", epochs=2, batch_size=6, state_dir=state_dir)


def train_until_killed(data, directory, has_state_dir, kill_index):
    indices = itertools.count()

    def kill_at_index(kind):
        if next(indices) == kill_index:
            print(kind, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    def handle_audit_event(event, arguments):
        is_change = event in ("os.rename", "os.remove") and Path(arguments[0]).exists()
        if is_change and Path(arguments[0]).is_relative_to(directory):
            kill_at_index(event)

    sys.addaudithook(handle_audit_event)
    register_optimizer_step_pre_hook(lambda *_: kill_at_index("step"))
    train(data, directory, has_state_dir)


def resume(data, run):
    if (run / "config.json").exists():
        pestzoo.load(run)
    if (run / ".pestzoo-started").exists() or (run / "resume.pt").exists():
        pestzoo.finetune(data, out=run, resume=True, workers=0)
    else:  # The run had ended. As documented, a state in `state_dir` can then remain.
        assert len(read_csv(run / "history.csv")) == 2
        for path in run.parent.glob("state/*"):
            path.unlink()


if __name__ == "__main__":
    cache_data_inspection().start()
    data, root, has_state_dir = sys.argv[1], Path(sys.argv[2]).resolve(), sys.argv[3] == "True"
    # This run is not forked, so that the children inherit everything that it imports lazily.
    train(data, root / "uninterrupted", has_state_dir)
    pestzoo.load(root / "uninterrupted/run")
    gc.freeze()
    for index in itertools.count():
        directory = root / str(index)
        if not run_forked(partial(train_until_killed, data, directory, has_state_dir, index)):
            break
        run_forked(partial(resume, data, directory / "run"))
