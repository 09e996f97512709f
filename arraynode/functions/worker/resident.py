"""The program of a slot's resident. `copilot/job/resident.py` is the other end, and has the protocol."""

import json
import os
import re
import signal
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from arraynode.functions.worker.generators import begin_call, call_on_trial
from arraynode.functions.worker.task_sources import TaskSources
from arraynode.functions.worker.typed_call import CallShape, TypedCall
from arraynode.functions.worker.unpacking import Unpacker
from copilot.formats.output_files import UnwritableOutput, open_to_all, write_outputs
from copilot.formats.types import Signature
from copilot.job.call_meter import USAGE_FILE, CallMeter


def serve(shape: CallShape, packed_file: str, home: str = "") -> None:
    program, folder = sys.argv
    # The interpreters that the function starts must find this same code.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (program, os.environ.get("PYTHONPATH"))))
    # Only a pod's wrapper sets this. The wrapper can report a kill for memory only once this process has
    # ended.
    kills_file = os.environ.pop("ARRAYNODE_KILLS_FILE", None)
    answers, calls = os.open(f"{folder}/answers", os.O_RDWR), os.open(f"{folder}/calls", os.O_NONBLOCK)
    os.set_blocking(calls, True)
    failure, types = "the function cannot be loaded", Signature.parse({}, shape.outputs).outputs
    meter = CallMeter()
    sources = TaskSources(shape, program, folder, home, is_on_pod=kills_file is not None)
    try:
        unpacker = Unpacker(Path(program).with_name(packed_file).read_bytes(), os.path.dirname(program))
        failure = "the function's setup failed"
        sources.note_loaded()
        call = TypedCall(shape, unpacker.function, unpacker.setup)
        unpacker.keep([call])
    except Exception as error:
        traceback.print_exc()
        _answer(answers, f"{failure}: {type(error).__name__}: {error}")
        return
    _answer(answers, "")
    is_on_trial = unpacker.loaded.reads_state
    while (line := os.read(calls, 8192)) != b"\n":
        if not line:
            os.killpg(0, signal.SIGKILL)
        request, cause, kills = json.loads(Path(os.fsdecode(line[:-1])).read_bytes()), "", _count(kills_file)
        os.environ.update(variables := request["variables"])
        key = int(variables["ARRAYNODE_INDEX"]), int(variables["ARRAYNODE_ATTEMPT"])
        generators, make = unpacker.generators(), partial(call, request["arguments"])
        is_on_trial = is_on_trial and not any(each.has_drawn for each in generators)
        sources.begin_call(request["arguments"], variables)
        meter.begin()
        began = time.monotonic()
        try:
            begin_call(generators, None if is_on_trial else key)
            outputs = call_on_trial(generators, key, make) if is_on_trial else make()
            write_outputs(variables["ARRAYNODE_OUTPUTS"], outputs, types)
        except UnwritableOutput as error:
            print(cause := str(error), error.__cause__, sep=": ", file=sys.stderr)
        except SystemExit:
            raise
        except BaseException as error:
            traceback.print_exc()
            cause = f"raised {type(error).__name__}"
        figures = meter.end(time.monotonic() - began)
        if kills_file:
            open_to_all(variables["ARRAYNODE_OUTPUTS"])
            open_to_all(variables["ARRAYNODE_CHECKPOINT"])
        if _count(kills_file) != kills:
            os._exit(128 + signal.SIGKILL)
        sources.end_call()
        if figures:
            with suppress(OSError):
                Path(folder, USAGE_FILE).write_text(json.dumps(figures))
                Path(folder, USAGE_FILE).chmod(0o644)  # In a pod, the copilot is another user.
        _answer(answers, cause)


def _count(kills_file: str | None) -> list[str]:
    return re.findall("oom_kill .*", Path(kills_file).read_text()) if kills_file else []


def _answer(pipe: int, cause: str) -> None:
    os.write(pipe, cause.partition("\n")[0].encode(errors="replace")[:500] + b"\n")
