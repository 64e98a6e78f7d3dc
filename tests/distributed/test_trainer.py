"""Training on a mesh follows training in one process, whose own tests hold it to PyTorch."""

from functools import partial

import numpy as np
import pytest
from support.mesh_programs import batch, small_gpt, with_statistics
from support.ranks import ALONE, on_ranks

from lumora import train

STEPS, MORE = 20, 3


def losses_in_one_process(steps, layers):
    trainer = train.Trainer(*small_gpt(layers=layers), device="reference")
    return [float(trainer.step(batch(step))) for step in range(steps)]


@pytest.fixture(scope="module")
def alone():
    losses = losses_in_one_process(STEPS + MORE, layers=2)
    assert losses[-1] < losses[0] - 0.3
    return losses


@pytest.mark.slow
@pytest.mark.parametrize("place", ["reference", "cpu"])
def test_a_gpt_on_eight_ranks_resumes_on_another_mesh(alone, place, tmp_path):
    file = tmp_path / "gpt.safetensors"
    ranks = on_ranks(8, "training", (2, 2, 2), STEPS, place, 4, 2, None, file)
    whole = sum(x.size * x.dtype.itemsize for x in train.named_leaves(train.load(file)).values())
    for losses, usage, _ in ranks:
        np.testing.assert_allclose(losses, alone[:STEPS], rtol=0, atol=1e-4)
        assert usage["state_bytes"] < 0.33 * whole
    assert [order for *_, order in ranks] == ["FFBFBFBB"] * 4 + ["FBFBFBFB"] * 4

    for shape in [(1, 4, 1), (1, 1, 3)] if place == "cpu" else [(1, 1, 2)]:
        for losses, *_ in on_ranks(max(shape), "training", shape, MORE, place, 2, 2, file):
            np.testing.assert_allclose(losses, alone[STEPS:], rtol=0, atol=1e-4)
    single = train.Trainer(*small_gpt(), device="reference")
    single.restore(file)
    assert float(single.step(batch(STEPS))) == pytest.approx(alone[STEPS], abs=1e-4)


def test_statistics_dropout_and_a_scan_resume_on_another_mesh(tmp_path):
    expected = with_statistics([None, None], tmp_path / "single")
    for found in on_ranks(4, "with_statistics", [(2, 2, 1), (1, 2, 2)], tmp_path / "mesh"):
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    single = train.load(tmp_path / "single")
    train.map_tree(
        partial(np.testing.assert_allclose, atol=1e-5), train.load(tmp_path / "mesh"), single
    )


# Each rank has a network namespace of its own, and nothing but the pair of veths joins them.
_TWO_MACHINES = """
set -e
ip link set lo up
unshare --net --uts --ipc sleep 600 & export OTHER=$!
until [ "$(readlink /proc/$OTHER/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
ip link add wire type veth peer name wire netns $OTHER
ip address add 192.0.2.1/24 dev wire
ip link set wire up
nsenter -t $OTHER -n -u sh -c 'hostname other; ip address add 192.0.2.2/24 dev wire
ip link set wire up; ip link set lo up'
for side in $$ $OTHER; do
  until nsenter -t $side -n ip link show wire | grep -q 'state UP'; do sleep 0.05; done
done
timeout -s KILL 90 "$@"
tail -n +3 /proc/net/dev | awk '/wire/ {print $2}' > "$RECEIVED"
"""
# It takes the place of ssh, with the same arguments: options, a host, and a line for a shell.
_REMOTE_SHELL = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
[ "$host" = 192.0.2.2 ] && exec nsenter -t "$OTHER" -n -u -i sh -c "$*"
exec sh -c "$*"
"""


def test_gradients_travel_in_one_bucket_between_two_machines(tmp_path):
    expected = losses_in_one_process(3, layers=1)
    parameters = sum(x.size for x in train.named_leaves(small_gpt(layers=1)[1]).values())
    (shell := tmp_path / "ssh").write_text(_REMOTE_SHELL)
    shell.chmod(0o755)
    launcher = ["-launcher", "ssh", "-launcher-exec", shell, "-iface", "wire"]
    ranks = on_ranks(
        *(2, "training", (2, 1, 1), 3, "reference", 1, 1),
        around=[*ALONE, _TWO_MACHINES, "sh"],
        launcher=[*launcher, "-hosts", "192.0.2.1,192.0.2.2"],
        environment={"RECEIVED": tmp_path / "received", "MPIR_CVAR_CH4_NETMOD": "ofi"}
        | {"FI_PROVIDER": "tcp", "FI_TCP_IFACE": "wire"},
    )
    for losses, usage, _ in ranks:
        np.testing.assert_allclose(losses, expected, rtol=0, atol=1e-4)
        # The loss goes with the gradients. Before them goes the count of targets.
        assert usage["sent"] == {"data": 3 * 4 * (parameters + 2)}
        assert usage["messages"] == {"data": 3 * 2}
        assert int((tmp_path / "received").read_text()) > usage["sent"]["data"]
