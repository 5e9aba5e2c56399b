"""torch still has the private names that we use."""

import torch
from torch import distributed
from torch.utils.data import default_collate

from lit_collate.structures import torch_private


def test_tree_leaves():
    assert torch_private.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_edit_count():
    values = torch.zeros(2)
    before = torch_private.edit_count(values)
    values[:1].add_(1)
    assert torch_private.edit_count(values) > before


def test_is_all_true():
    assert torch_private.IS_ALL_TRUE(torch.tensor([True, True]))
    assert not torch_private.IS_ALL_TRUE(torch.tensor([True, False]))


def test_new_shared_storage():
    assert torch_private.new_shared_storage(8).is_shared()


def test_register_collate():
    class Own:
        pass

    torch_private.register_collate(Own, lambda values, **_: len(values))
    assert default_collate([Own(), Own()]) == 2


def test_default_store():
    store = distributed.HashStore()
    distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        torch_private.default_store().set("key", "value")
        assert torch_private.default_store().get("key") == b"value"
    finally:
        distributed.destroy_process_group()
