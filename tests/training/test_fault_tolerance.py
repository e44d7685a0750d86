"""FaultTolerance and ProcessGroupHCCL on the real torchft, with every server on loopback."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.support.errors import error_of
from tests.support.fault_tolerance import QUIET, join, needs_torchft, start_lighthouse
from tests.support.ranks import ROOT, clean_env, compared_with, npu_env, on_npu

pytestmark = [needs_torchft, pytest.mark.slow]

# The example: a real torchft_lighthouse, and a replica that is killed in mid-step.


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    command = [sys.executable, ROOT / "examples/fault_tolerance.py", "--events", folder / "events"]
    listening = set()
    with (
        (folder / "output").open("w") as output,
        subprocess.Popen(command, env=clean_env(**npu_env()), stdout=output, stderr=output) as run,
    ):
        launcher, deadline = psutil.Process(run.pid), time.monotonic() + 400
        while run.poll() is None and time.monotonic() < deadline:
            listening |= addresses_of(launcher)
            time.sleep(0.5)
        if run.poll() is None:
            for process in [*launcher.children(recursive=True), launcher]:
                process.kill()
    printed = (folder / "output").read_text()
    assert run.returncode == 0, printed
    survivor, victim = json.loads((folder / "events").read_text())
    return {"survivor": survivor, "victim": victim, "printed": printed, "listening": listening}


def addresses_of(launcher):
    try:
        sockets = [s for child in launcher.children() for s in child.net_connections("tcp")]
    except psutil.Error:  # One of them has just ended.
        return set()
    return {s.laddr for s in sockets if s.status == psutil.CONN_LISTEN}


def replay(steps):
    """The committed steps, unsharded on the CPU, each on the data of those that took part."""
    from examples import fault_tolerance as job

    torch.manual_seed(0)
    model = job.build_model()
    optimizer, schedule = job.build_optimizer(model)
    figures = []
    for step in steps:
        shares = range(step["replicas"] * job.RANKS)
        optimizer.zero_grad()
        loss = torch.stack([job.loss_on(model, step["step"], s, "cpu") for s in shares]).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), job.MAX_NORM)
        optimizer.step()
        schedule.step()
        figures += [loss.item(), norm.item()]
    return figures, model.state_dict()


def test_the_survivor_discards_the_broken_step_and_goes_on_alone(example):
    steps = example["survivor"][:-1]
    (broken,) = [index for index, step in enumerate(steps) if not step["committed"]]
    assert [step["replicas"] for step in steps[broken - 1 : broken + 2]] == [2, 2, 1]
    assert [step["step"] for step in steps if step["committed"]] == list(range(len(steps) - 1))
    assert "discarded 1 step(s)" in example["printed"]


def test_losses_norms_and_weights_are_those_of_whole_steps(example):
    *steps, end = example["survivor"]
    committed = [step for step in steps if step["committed"]]
    compared_with("unsharded torch on the CPU")
    ((figures, weights),) = on_npu(replay, committed, init=False)
    assert [s[name] for s in committed for name in ("loss", "norm")] == pytest.approx(figures, 1e-3)
    ours = {name: torch.tensor(weight) for name, weight in end["weights"].items()}
    torch.testing.assert_close(ours, weights, rtol=0, atol=1e-4)


def test_the_restarted_replica_heals_and_ends_with_identical_weights(example):
    *steps, end = example["victim"]
    last_before = [step for step in steps if step["life"] == 0][-1]
    first_after = next(step for step in steps if step["life"] == 1)
    assert first_after["step"] > last_before["step"] + 1
    assert end["weights"] == example["survivor"][-1]["weights"]


def test_everything_listens_on_loopback_only(example):
    assert {address.ip for address in example["listening"]} == {"127.0.0.1"}
    # At least the lighthouse, and the survivor's store, manager and two checkpoint servers.
    assert len(example["listening"]) >= 5


# The process group.


def stall_and_rebuild():
    from npu_adapter.parallel import ProcessGroupHCCL

    rank, port, store = dist.get_rank(), [None], None
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        port = [listener.getsockname()[1]]
        options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
        store = dist.TCPStore("127.0.0.1", port[0], is_master=True, **options)
    dist.broadcast_object_list(port)
    group = ProcessGroupHCCL(timedelta(seconds=60))

    def start_sum():
        return group.allreduce([torch.tensor([rank + 1.0], device="npu")], dist.AllreduceOptions())

    seen = {"unconfigured": error_of(start_sum)}
    group.configure(f"127.0.0.1:{port[0]}/first", "0", rank, 2, 1)
    backend = group.parent._get_backend(torch.device("npu"))
    seen["ranks"] = backend.options.global_ranks_in_group, "TORCH_HCCL_BLOCKING_WAIT" in os.environ
    seen["first"] = start_sum().get_future().wait()[0].item(), group.errored()
    if rank == 0:  # Its peer is alive, and stays away.
        group.set_timeout(timedelta(seconds=0.5))
        seen["stalled"] = error_of(start_sum().get_future().wait), group.errored() is not None
        seen["afterwards"] = error_of(start_sum), error_of(backend.barrier)
        group.set_timeout(timedelta(seconds=60))
    dist.barrier()
    group.configure(f"127.0.0.1:{port[0]}/second", "0", rank, 2, 2)
    seen["second"] = start_sum().get_future().wait()[0].item(), group.errored()
    dist.barrier()
    del store
    os.environ["RANK_TABLE_FILE"] = "ranks.json"
    return {**seen, "rank table": error_of(ProcessGroupHCCL)}


def test_a_stalled_collective_aborts_the_group_and_a_new_quorum_rebuilds_it():
    first, second = on_npu(stall_and_rebuild, world=2, env=QUIET)
    for seen in (first, second):
        assert seen["first"] == seen["second"] == (3.0, None)
        assert seen["ranks"] == ([0, 1], False)
        assert "not yet configured" in seen["unconfigured"]
        assert "Unset RANK_TABLE_FILE" in seen["rank table"]
    assert first["stalled"][0].startswith("RuntimeError") and first["stalled"][1]
    assert all("aborted" in error for error in first["afterwards"])


# The manager.


def failed_heal_and_mistakes():
    from npu_adapter.parallel import FaultTolerance

    lighthouse, address = start_lighthouse()
    ft, model, optimizer = join(address)
    manager, rank = ft._manager, dist.get_rank()
    advertised = [manager._checkpoint_transport.metadata(), manager._store.get("manager_addr")]

    def refused(model=model, **options):
        return error_of(FaultTolerance, model, optimizer, ft._mesh, **options)

    errors = {
        "begin_step()": error_of(ft.commit),
        "do not fit replicas=2": refused(lighthouse=address, replica=2, replicas=2),
        "would train apart": refused(replicas=2),
        "http://host:port": refused(lighthouse=address.removeprefix("http://")),
        "Call parallelize first": refused(torch.nn.Linear(1, 1), lighthouse=address),
        "state['count'] cannot be healed": refused(lighthouse=address, state={"count": 1}),
    }
    ft.load_state_dict({"step": 4})
    ft.begin_step()
    committed = [ft.commit()]
    # What a heal leaves behind if it reaches one rank and fails on the other.
    ft.begin_step()
    if rank:
        manager.report_error(RuntimeError("the peer went away"))
    else:
        manager.load_state_dict({"step": 9, "batches_committed": 9})
    committed.append(ft.commit())
    dist.barrier()
    ft.shutdown()
    del lighthouse
    return advertised, errors, committed, ft.state_dict()


@pytest.fixture(scope="module")
def one_replica():
    return on_npu(failed_heal_and_mistakes, world=2, env=QUIET)


def test_a_lighthouse_on_loopback_makes_the_replica_advertise_loopback(one_replica):
    for (transport, manager), *_ in one_replica:
        assert transport.startswith("http://127.0.0.1:") and manager.startswith(
            b"http://127.0.0.1:"
        )


def test_an_error_on_one_rank_stops_the_step_on_all_and_none_stays_ahead(one_replica):
    assert [result[2:] for result in one_replica] == [([True, False], {"step": 5})] * 2


def test_mistakes_are_named(one_replica):
    for wanted, error in one_replica[0][1].items():
        assert error and wanted in error


def stall_once(folder):
    """Two replicas of one offloaded rank. The second leaves the first waiting in one step."""
    from npu_adapter.checkpoint import to_cpu

    replica = int(os.environ["RANK"])
    torch.npu.set_device(replica)
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
    shared = dist.FileStore(str(folder / "shared"), 2)
    if replica == 0:
        _lighthouse, address = start_lighthouse(min_replicas=2)
        shared.set("address", address)
    options = {"replica": replica, "replicas": 2, "timeout": timedelta(seconds=8)}
    ft, model, optimizer = join(shared.get("address").decode(), replica, offload=True, **options)
    commits = []
    for attempt in range(3):
        ft.begin_step()
        optimizer.zero_grad()
        if (replica, attempt) == (1, 1):
            ft._manager.report_error(RuntimeError("this replica skips its collectives"))
        model(torch.full((1, 2), replica - 0.3, device="npu")).square().sum().backward()
        commits.append(ft.commit())
        if commits[-1]:
            optimizer.step()
    shared.set(f"finished {replica}", "")
    shared.wait(["finished 0", "finished 1"])
    return commits, to_cpu(model.weight)


def test_a_timeout_costs_one_step_and_the_same_replicas_go_on(tmp_path):
    first, second = on_npu(stall_once, tmp_path, world=2, init=False, env=QUIET)
    assert first[0] == second[0] == [True, False, True]
    assert torch.equal(first[1], second[1])


def join_nobody():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        return error_of(join, address, timeout=timedelta(seconds=2))


def test_a_lighthouse_that_is_not_running_is_named():
    (error,) = on_npu(join_nobody, env=QUIET)
    assert error.startswith("AdapterError") and "Check that torchft_lighthouse is running" in error


class Code:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")

    def state_dict(self):
        return {"hook": self}

    load_state_dict = None


def strangers(folder):
    import psutil

    from npu_adapter.parallel.fault_tolerance.transport import Transport

    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    lighthouse, address = start_lighthouse()
    before = listening()
    ft, *_ = join(address, secret="ours")
    seen = {"addresses": [listener.ip for listener in listening() - before]}
    ours, timeout = ft._transport, timedelta(seconds=20)
    peer, stranger = (
        Transport(socket.AF_INET, "127.0.0.1", "127.0.0.1", secret, timeout)
        for secret in ("ours", "theirs")
    )

    def status(**headers):
        connection = http.client.HTTPConnection(*ours._server.server_address, timeout=20)
        connection.request("GET", "/checkpoint/1/full", headers=headers)
        return connection.getresponse().status

    ours.send_checkpoint([1], 1, {"weight": torch.ones(2)}, timeout)
    # Not even a holder's signature opens another server than the one it was made for.
    tokens = "", ours.metadata().partition("#")[2], peer._sign("asks", peer.address())
    seen["statuses"] = [status(), *(status(Authorization=token) for token in tokens)]
    seen["weight"] = peer.recv_checkpoint(0, ours.metadata(), 1, timeout)["weight"].tolist()
    seen["stranger"] = error_of(stranger.recv_checkpoint, 0, ours.metadata(), 1, timeout)
    peer.send_checkpoint([0], 1, Code(folder / "ran").state_dict(), timeout)
    error_of(ours.recv_checkpoint, 1, peer.metadata(), 1, timeout)
    seen["code"] = error_of(ft.begin_step)
    seen["own code"] = error_of(join, address, state={"hooks": Code(folder / "ran")})
    del lighthouse
    return seen


def test_weights_go_only_to_holders_of_the_secret_and_no_code_comes_back(tmp_path):
    (seen,) = on_npu(strangers, tmp_path, env=QUIET)
    assert seen["addresses"] == ["127.0.0.1"] * 3
    assert (seen["statuses"], seen["weight"]) == ([403] * 4, [1, 1])
    assert "the same secret=" in seen["stranger"]
    assert "more than tensors and plain data" in seen["code"]
    assert "state['hooks'] holds" in seen["own code"]
    assert not (tmp_path / "ran").exists()
