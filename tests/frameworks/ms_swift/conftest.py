import functools
import os

import pytest

from tests.frameworks.ms_swift import inputs, jobs, results
from tests.support.ranks import clean_env, npu_env

TRAINING = {
    "template": "chatml",
    "system": "",
    "train_iters": 3,
    "micro_batch_size": 2,
    "global_batch_size": 4,
    "max_length": 128,
    "lr": 2e-3,
    "lr_decay_style": "constant",
    "lora_dropout": 0,
    "logging_steps": 1,
    "add_version": False,
    "dataloader_num_workers": 0,
    # Packing would otherwise spawn a process, which imports everything again.
    "dataloader_multiprocessing_context": "fork",
    "dataset_num_proc": 1,
    "no_save_optim": True,
}


def pytest_addoption(parser):
    parser.addoption("--store-results", action="store_true", help=f"update {results.RESULTS.name}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    case = dict(item.user_properties).get("family")
    if case and call.when == "call" and item.config.getoption("store_results", False):
        results.store(*case, report.outcome)
    return report


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """A folder for the session, and the environment that every rank inherits."""
    folder = tmp_path_factory.mktemp("ms_swift")
    caches = {"MODELSCOPE_CACHE": folder / "cache", "HF_DATASETS_CACHE": folder / "cache"}
    env = clean_env(**npu_env(), **caches, HF_HUB_OFFLINE="1", CUDA_DEVICE_MAX_CONNECTIONS="1")
    with pytest.MonkeyPatch.context() as patch:
        for name in set(os.environ) - set(env):
            patch.delenv(name)
        for name, value in env.items():
            patch.setenv(name, str(value))
        rows = inputs.conversations()
        inputs.write_rows(rows, folder / "rlhf.jsonl")
        inputs.write_rows([{"messages": row["messages"]} for row in rows], folder / "sft.jsonl")
        yield folder


@pytest.fixture(scope="session")
def model(home):
    """Return the options that name a tiny model."""

    @functools.cache
    def model(kind):
        inputs.write_model(kind, home / kind)
        return {"model": home / kind, "model_type": kind.partition("-")[0], "template": "chatml"}

    return model


@pytest.fixture(scope="session")
def training(home, model):
    """Return the options of a short training job."""
    return lambda kind, command="sft": {
        **model(kind),
        **TRAINING,
        "dataset": home / f"{command}.jsonl",
    }


@pytest.fixture(scope="session")
def train(home, training):
    """Train, or return the job that has already run with these options."""
    finished = {}

    def train(kind, command="sft", **options):
        key = (kind, command, *sorted(options.items()))
        if key not in finished:
            folder = home / f"job{len(list(home.glob('job*.0.log')))}"
            finished[key] = jobs.run(command, folder, **{**training(kind, command), **options})
        return finished[key]

    return train
