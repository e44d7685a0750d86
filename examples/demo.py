"""Trains with train_gpt.py, resumes from its checkpoint in new processes, and compares."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

STEPS, SAVE_STEP = 60, 40
TIMEOUT = 900


def count_real_npus() -> int:
    if not any(Path("/dev").glob("davinci[0-9]*")) or os.environ.get("NPU_ADAPTER_EMULATE") == "1":
        return 0
    import npu_adapter  # noqa: F401  # isort: skip  # Explains a torch_npu that does not load.
    import torch_npu

    return torch_npu.npu.device_count()


def train(ranks: int, env: dict[str, str], losses: Path, *options: object) -> dict[int, float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--master-addr=127.0.0.1", f"--master-port={port}"),
        *(Path(__file__).with_name("train_gpt.py"), f"--steps={STEPS}", f"--losses={losses}"),
        "--deterministic",  # By default a card sums some gradients in no fixed order.
        *options,
    ]
    with subprocess.Popen(list(map(str, command)), env=env) as launcher:
        try:
            status = launcher.wait(TIMEOUT)
        finally:
            launcher.terminate()  # torchrun passes this on to its ranks.
    if status:
        sys.exit("Training failed; its error is above.")
    return {int(step): loss for step, loss in json.loads(losses.read_text()).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's own language reference")
    text = parser.parse_args().text
    if text and not (text.is_file() and os.access(text, os.R_OK) and text.stat().st_size > 64):
        parser.error(f"--text {text}: give a readable file of more than 64 bytes")

    # Megatron warns of each NVIDIA library that it does not find.
    env = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore", **os.environ}
    if npus := count_real_npus():
        where = "Ascend NPUs"
    else:
        where = "the EMULATOR (host memory, not Ascend hardware)"
        env.update(NPU_ADAPTER_EMULATE="1", TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    env.setdefault("GLOO_SOCKET_IFNAME", "lo")
    ranks = 1 if npus == 1 else 2

    with tempfile.TemporaryDirectory(prefix="npu-adapter-demo-") as name:
        folder = Path(name)
        print(f"1. Training on {text or 'the Python language reference'}, on {where}", flush=True)
        if text is None:
            text = folder / "reference.txt"
            text.write_text("\n".join(topics.values()), encoding="utf-8")
        data, saved = f"--text={text}", folder / "checkpoint"
        straight = train(
            ranks, env, folder / "a.json", data, f"--save={saved}", f"--save-step={SAVE_STEP}"
        )
        print(f"\n2. Resuming from step {SAVE_STEP} in new processes", flush=True)
        resumed = train(ranks, env, folder / "b.json", data, f"--load={saved}")

    print("\n3. Comparing\nstep  uninterrupted  resumed")
    later = range(SAVE_STEP + 1, STEPS + 1)
    for step in (later[0], *later[4::5]):
        print(f"{step:4}  {straight[step]:13.9f}  {resumed[step]:.9f}")
    if different := [step for step in later if resumed[step] != straight[step]]:
        sys.exit(f"FAILED: the resumed loss differs at steps {different}.")
    if not straight[STEPS] < straight[1]:
        sys.exit(f"FAILED: the loss went from {straight[1]:.3f} to {straight[STEPS]:.3f}.")
    print(f"\nThe loss fell from {straight[1]:.3f} to {straight[STEPS]:.3f}, on {where}.")
    print(f"All {len(later)} resumed losses equal the uninterrupted ones, bit for bit.")


if __name__ == "__main__":
    main()
