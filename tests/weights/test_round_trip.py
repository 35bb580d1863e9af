"""Tensors through a capture and its buckets and into a store, bit for bit."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton import BatonError
from baton.v1 import weights_pb2
from baton.weights.snapshot import packing, sharing
from baton.weights.snapshot.layout import ALIGNMENT, Extent, Layout, TensorSpec, cut
from baton_rollout.store import SnapshotStore
from tests.support.services import assert_same_bits
from tests.support.snapshots import Sender, seal, stage, write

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
    sender = Sender(delta=True, piece_bytes=updates[0][0] * ALIGNMENT)
    for version, (blocks, share) in enumerate(updates, 1):
        for name in random.sample(list(tensors), len(tensors)):
            old = tensors.pop(name)
            chosen = torch.rand(old.shape, generator=generator) < share
            tensors[name] = torch.where(chosen, random_tensor(old.shape, old.dtype, generator), old)
        sent = serve(store, tensors, version, bucket_bytes=blocks * ALIGNMENT, sender=sender)
        assert sent <= (0 if share == 0 and version > 1 else store.layout.nbytes)


def test_a_delta_keeps_the_sign_of_zero():
    tensors = {"w": torch.zeros(1000)}
    store = store_for(tensors)
    serve(store, tensors, 1, sender=(sender := Sender(delta=True)))
    tensors["w"][5] = -0.0
    assert 0 < serve(store, tensors, 2, sender=sender) < 100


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
    write(store, whole)
    write(store, weights_pb2.Bucket(version=1, pieces=[weights_pb2.Piece(length=4)], payload=bytes(4)))
    with pytest.raises(BatonError, match="does not match the sender's digest"):
        seal(store, holder.served.info)


def test_a_delta_on_another_base_is_refused_by_name():
    tensors = {"w": torch.zeros(1000)}
    store = store_for(tensors)
    serve(store, tensors, 1, sender=(sender := Sender(delta=True)))
    serve(store, {"w": torch.ones(1000)}, 2)
    with pytest.raises(BatonError, match=r"'w'.*does not hold"):
        stage(store, tensors.items(), 3, sender=sender)
    assert store.version == 2


def test_a_delta_copies_no_unchanged_bytes_while_the_spare_holds_the_version_before():
    tensors = {"w": torch.zeros(1000)}
    store, sender = store_for(tensors), Sender(delta=True)
    for version in range(1, 6):
        tensors["w"][version] = version
        if version >= 3:  # A copy from the served slot would bring this damage along.
            store.served.slot.array[-200] ^= 1
            sender.capture(store.layout, tensors)
            store.open(version)
            [write(store, bucket) for bucket in sender.buckets(version)]
            seal(store, sender.info(version))
            store.served.slot.array[-200] ^= 1
            store.promote(version)
        else:
            serve(store, tensors, version, sender=sender)
    assert_same_bits(dict(store.layout.tensors(store.served.slot.array)), tensors)
    stage(store, [("w", torch.ones(1000))], 6)  # It is never committed, and leaves other bytes in the spare.
    tensors["w"][9] = 9
    assert serve(store, tensors, 7, sender=sender) < 100


@given(st.lists(st.integers(0, 700), min_size=1, max_size=6), st.integers(1, 1500), st.randoms(use_true_random=False))
def test_a_buckets_runs_cover_its_extents_and_no_other_bytes(sizes, bucket_bytes, random):
    layout = Layout(TensorSpec(str(index), (size,), torch.uint8) for index, size in enumerate(sizes))
    extents = cut((Extent(index, 0, size) for index, size in enumerate(sizes)), random.randint(1, bucket_bytes))
    chosen = [each for each in extents if random.random() < 0.8]
    touched = np.zeros(layout.nbytes, np.uint8)
    for bucket in packing.buckets(layout, chosen, bucket_bytes):
        runs = packing.runs_of(layout, bucket)
        assert sum(run.length for run in runs) == bucket.size <= bucket_bytes
        for run in runs:
            touched[run.slot_offset :][: run.length] += 1
    assert all((layout.bytes_of(touched, each) == (each in chosen)).all() for each in extents)
    assert all(len(packing.runs_of(layout, each)) == 1 for each in packing.buckets(layout, extents, bucket_bytes))


def test_a_slot_that_a_helper_did_not_give_back_is_never_sealed_or_used_again():
    tensors = {"w": torch.ones(1000)}
    store, sender = store_for(tensors), Sender()
    sender.capture(store.layout, tensors)
    store.open(1)
    [bucket] = sender.buckets(1)
    lent, _ = store.staging(1).begin_write(bucket)
    lent.array[:] = sender.latest.array
    with pytest.raises(BatonError, match="has not arrived"):
        seal(store, sender.info(1))
    for version in (2, 3):
        serve(store, tensors, version)
    assert lent not in store.slots


def test_nothing_that_is_left_from_an_abandoned_update_reaches_the_next():
    tensors = {"w": torch.ones(1000)}
    store, sender = store_for(tensors), Sender()
    sender.capture(store.layout, {"w": torch.zeros(1000)})
    [late_bucket] = sender.buckets(1)
    abandoned = store.open(1)
    ticket = abandoned.offer()
    stage(store, tensors.items(), 1)  # A replica that catches up may stage the same version again.
    with pytest.raises(BatonError, match="not being staged"):
        abandoned.write(late_bucket, np.frombuffer(late_bucket.payload, np.uint8))
    with pytest.raises(BatonError, match="did not hand over"):
        sharing.fetch_slot(ticket)
    assert store.sealed.damage() is None
    assert len(store.slots) == 2


def test_digests_that_leave_out_some_bytes_are_refused():
    tensors = {"w": torch.ones(1000)}
    store, sender = store_for(tensors), Sender(piece_bytes=512)
    sender.capture(store.layout, tensors)
    store.open(1)
    [write(store, bucket) for bucket in sender.buckets(1)]
    del (info := sender.info(1)).pieces[3]
    with pytest.raises(BatonError, match="another architecture"):
        seal(store, info)


def test_the_same_bytes_under_another_dtype_are_refused():
    holder, other = (store_for({"w": torch.ones(8, dtype=dtype)}) for dtype in (torch.bfloat16, torch.float16))
    serve(holder, {"w": torch.ones(8, dtype=torch.bfloat16)}, 1)
    other.open(1)
    for bucket in holder.buckets(holder.served):
        write(other, bucket)
    with pytest.raises(BatonError, match="another architecture or dtype"):
        seal(other, holder.served.info)
