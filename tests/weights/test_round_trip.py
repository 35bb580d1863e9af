"""Tensors through the packer and into a store, bit for bit."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton import BatonError
from baton.v1 import weights_pb2
from baton.weights.layout import ALIGNMENT, Layout, TensorSpec
from baton.weights.packing import DeltaBase
from baton.weights.transports import auto_transports
from baton_rollout.store import SnapshotStore
from tests.support.services import assert_same_bits
from tests.support.snapshots import stage

MEGABYTE = 1 << 20
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool]


def store_for(tensors, folder=None):
    specs = [TensorSpec(name, tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]
    return SnapshotStore(Layout.from_manifest(Layout(specs).to_manifest()), folder)


def serve(store, tensors, version, **options):
    sent = stage(store, tensors.items(), version, **options)
    store.promote(version)
    assert_same_bits(
        dict(store.layout.tensors(store.served.slot.array)), {n: t.contiguous() for n, t in tensors.items()}
    )
    return sent


def random_tensor(shape, dtype, generator):
    values = torch.randn(shape, generator=generator) * 40
    return (
        values > 0 if dtype == torch.bool else values.to(dtype) if dtype.is_floating_point else values.long().to(dtype)
    )


@pytest.mark.parametrize("elements", [0, MEGABYTE // 2 - 1, MEGABYTE // 2, MEGABYTE // 2 + 1, 3 * MEGABYTE + 5])
def test_a_tensor_around_the_bucket_size_arrives_whole(elements):
    tensors = {"first": torch.randn(elements).bfloat16(), "empty": torch.ones(0, 4), "last": torch.randn(7)}
    serve(store_for(tensors), tensors, 1, bucket_bytes=MEGABYTE)


@pytest.mark.parametrize("in_files", [False, True])
def test_mixed_dtypes_of_odd_sizes_arrive_whole(tmp_path, in_files):
    tensors = {"a": torch.randn(3).bfloat16(), "b": torch.randn(2), "c": torch.tensor([2**62 + 1, -1])}
    serve(store_for(tensors, tmp_path if in_files else None), tensors, 1)
    assert not list(tmp_path.iterdir())


@given(
    kinds=st.lists(
        st.tuples(st.lists(st.integers(0, 40), max_size=3), st.sampled_from(DTYPES)), min_size=1, max_size=6
    ),
    updates=st.lists(
        st.tuples(st.integers(1, 64), st.sampled_from([0, 0.001, 0.05, 0.19, 0.5, 1])), min_size=1, max_size=4
    ),
    random=st.randoms(use_true_random=False),
)
def test_random_tensors_and_deltas_survive_random_buckets_in_any_order(kinds, updates, random):
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    tensors = {f"t{index}": random_tensor(shape, dtype, generator) for index, (shape, dtype) in enumerate(kinds)}
    store = store_for(tensors)
    base = DeltaBase(store.layout)
    for version, (blocks, share) in enumerate(updates, 1):
        for name in random.sample(list(tensors), len(tensors)):
            old = tensors.pop(name)
            chosen = torch.rand(old.shape, generator=generator) < share
            tensors[name] = torch.where(chosen, random_tensor(old.shape, old.dtype, generator), old)
        sent = serve(store, tensors, version, bucket_bytes=blocks * ALIGNMENT, base=base)
        assert sent <= (0 if share == 0 and version > 1 else store.layout.nbytes)


def test_a_delta_keeps_the_sign_of_zero():
    tensors = {"w": torch.zeros(1000)}
    store = store_for(tensors)
    serve(store, tensors, 1, base=(base := DeltaBase(store.layout)))
    tensors["w"][5] = -0.0
    assert 0 < serve(store, tensors, 2, base=base) < 100


def test_a_strided_tensor_is_sent_by_value():
    tensors = {
        "transposed": torch.randn(5, 3).T,
        "column": torch.randn(1, 9)[:, 4],
        "expanded": torch.ones(1).expand(6),
    }
    stage(store := store_for(tensors), tensors.items(), 1)
    for name, tensor in store.layout.tensors(store.sealed.slot.array):
        assert torch.equal(tensor, tensors[name])


def test_bytes_written_after_a_tensor_was_whole_are_verified_too():
    tensors = {"w": torch.ones(1000)}
    serve(holder := store_for(tensors), tensors, 1)
    (store := store_for(tensors)).open(1)
    [whole] = holder.buckets(holder.served)
    store.write(whole, np.frombuffer(whole.payload, np.uint8))
    store.write(weights_pb2.Bucket(version=1, pieces=[weights_pb2.Piece(length=4)]), np.zeros(4, np.uint8))
    with pytest.raises(BatonError, match="does not match the sender's digest"):
        store.seal(holder.served.info)


def test_a_delta_on_another_base_is_refused_by_name():
    tensors = {"w": torch.zeros(1000)}
    store = store_for(tensors)
    serve(store, tensors, 1, base=(base := DeltaBase(store.layout)))
    serve(store, {"w": torch.ones(1000)}, 2)
    with pytest.raises(BatonError, match=r"'w'.*does not hold"):
        stage(store, tensors.items(), 3, base=base)
    assert store.version == 2


@pytest.mark.parametrize(
    ("own", "replicas", "expected"),
    [
        (None, [[], []], "gloo"),
        (None, [["a"]], "gloo"),
        ("a", [[]], "gloo"),
        ("a", [["b", "c"], ["d", "e"]], "nccl"),
        ("a", [["b"], ["a"]], "grpc"),
        ("a", [["b"], ["b"]], "grpc"),
    ],
)
def test_auto_picks_nccl_only_between_distinct_gpus(own, replicas, expected):
    receivers = [weights_pb2.Receiver(gpus=gpus, node="here") for gpus in replicas]
    assert auto_transports(own, "there", receivers)[0] == expected
    assert auto_transports(own, "here", receivers)[:2] == ["shared", expected]


def test_the_same_bytes_under_another_dtype_are_refused():
    holder, other = (store_for({"w": torch.ones(8, dtype=dtype)}) for dtype in (torch.bfloat16, torch.float16))
    serve(holder, {"w": torch.ones(8, dtype=torch.bfloat16)}, 1)
    other.open(1)
    for bucket in holder.buckets(holder.served):
        other.write(bucket, np.frombuffer(bucket.payload, np.uint8))
    with pytest.raises(BatonError, match="another architecture or dtype"):
        other.seal(holder.served.info)
