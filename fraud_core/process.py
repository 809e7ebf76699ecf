"""Training in a subprocess, which isolates each model's crashes and framework imports."""

import json
import os
import subprocess
import tempfile

from fraud_core.errors import DoesNotApply, InputError, TrainingError, TransientError
from fraud_core.settings import get_settings
from fraud_core.store import ArtifactRef, Store
from fraud_core.train import Job, train
from fraud_core.utils.imports import import_xgboost_without_sklearn
from fraud_core.utils.progress import ProgressCallback
from fraud_core.utils.subprocesses import reserve_stdout, start_module
from fraud_core.utils.threads import get_thread_limit_variables, get_wait_policy_variables
from fraud_core.utils.tracebacks import (
    OMISSION_NOTICE,
    format_error,
    format_traceback,
)

# Not an argument: a job names the store's URL, and `ps` shows arguments to every user.
_JOB_VARIABLE = "FRAUDFLOW_JOB"


def train_in_process(
    job: Job,
    progress: ProgressCallback = lambda fraction_done, message: None,
    *,
    hide_gpu: bool = False,
) -> ArtifactRef:
    """Run `train(job)` in a child process, which ends if this one does.

    Args:
        job: The model, its inputs and its store.
        progress: Called with the fraction done and a message.
        hide_gpu: The child sees no CUDA device.

    Returns:
        The reference that `Trained.open` takes.

    Raises:
        InputError: As from `train`.
        TrainingError: The child ended without a result.

    Example:
        >>> from fraud_core import Trained
        >>> from fraud_core import ModelSpec, load_dataset
        >>> from fraud_core.prepare import prepare
        >>> store = Store()
        >>> prepared = prepare(load_dataset("generated:ato?rows=3000"), store)
        >>> job = Job(model=ModelSpec.parse("logistic"), prepared=prepared, store=store.url)
        >>> Trained.open(train_in_process(job)).name
        'logistic'
    """
    if cached := Store(job.store).find(job.key):
        return cached
    environment = os.environ | get_wait_policy_variables() | get_thread_limit_variables(job.threads)
    environment[_JOB_VARIABLE] = job.model_dump_json()
    if hide_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with (
        tempfile.TemporaryFile() as error_output,
        start_module([__name__], environment, stdout=subprocess.PIPE, stderr=error_output) as child,
    ):
        assert child.stdout is not None
        try:
            for line in child.stdout:
                match json.loads(line):
                    case {"progress": [fraction_done, message]}:
                        progress(fraction_done, message)
                    case {"ref": ref}:
                        return ArtifactRef.model_validate(ref)
                    case {"does_not_apply": message}:
                        raise DoesNotApply(message)
                    case {"bad_input": message}:
                        raise InputError(message)
                    case {"transient": message}:
                        raise TransientError(message)
                    case {"failed": message, "traceback": details}:
                        failure = TrainingError(message)
                        failure.add_note(details)
                        raise failure
            exit_code = child.wait()
        finally:
            child.kill()
        error_output.seek(0)
        cause = (
            f"signal {-exit_code}, perhaps for lack of memory"
            if exit_code < 0
            else f"exit code {exit_code}"
        )
        failure = TrainingError(f"Its process ended with {cause}")
        output = error_output.read()[-2000:].decode(errors="replace")
        failure.add_note(output if get_settings().is_debug else f"Its output is {OMISSION_NOTICE}.")
        raise failure


def _run_job(job: Job) -> None:
    events = reserve_stdout()

    def send_event(**event: object) -> None:
        events.write(json.dumps(event).encode() + b"\n")
        events.flush()

    try:
        if job.model.family == "xgboost":
            import_xgboost_without_sklearn()
        ref = train(
            job, lambda fraction_done, message: send_event(progress=[float(fraction_done), message])
        )
        send_event(ref=ref.model_dump())
    except DoesNotApply as error:
        send_event(does_not_apply=str(error))
    except InputError as error:
        send_event(bad_input=str(error))
    except TransientError as error:
        send_event(transient=str(error))
    except Exception as error:
        send_event(failed=format_error(error), traceback=format_traceback(error))


if __name__ == "__main__":
    _run_job(Job.model_validate_json(os.environ.pop(_JOB_VARIABLE)))
