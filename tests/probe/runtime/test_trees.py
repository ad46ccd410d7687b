"""A call's arguments come back as they were given, and their skeleton holds no tensor."""

import collections

import pytest
import torch

from stepwatch.probe.capture.batches import Batch
from stepwatch.probe.runtime import trees

A, B = torch.ones(2), torch.nn.Parameter(torch.zeros(2))


@pytest.mark.parametrize("args", [(), (A, 2), (0.5, A, None, B), (A, [B, 1]), (A, slice(1)), (3, "text")])
def test_a_call_is_put_together_again(args):
    skeleton, tensors = trees.split_call(args, {"dim": 1})
    assert repr(trees.join(skeleton, tensors)) == repr((args, {"dim": 1}))
    assert [*map(id, tensors)] == [*map(id, trees.tensors_in(args))]
    assert not any(isinstance(leaf, torch.Tensor) for _, leaf in trees.leaves(skeleton))


def test_an_attribute_that_has_a_propertys_name_is_put_back():
    class Store:
        key = property(lambda self: vars(self)["key"])

    store = Store()
    vars(store).update(key="user", x=torch.ones(2))
    assert trees.join(*trees.split(store)).key == "user"


def test_a_graphs_data_has_its_name_and_not_the_offsets_beside_it():
    graph = {"_slices": {"user": {"x": torch.arange(3)}}, "_stores": {"user": {"_mapping": {"x": torch.ones(9)}}}}
    assert Batch(graph).fields["user.x"].shape == (9,)


def test_an_object_with_a_base_that_is_written_in_c_is_left_whole():
    class Blocks(collections.deque):
        pass

    blocks = Blocks([1, 2])
    blocks.values = torch.ones(2).numpy()
    tensor, whole = trees.join(*trees.split((A, blocks), arrays=True))
    assert tensor is A and whole is blocks
