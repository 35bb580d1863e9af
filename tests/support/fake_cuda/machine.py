"""Makes this process the first rank of a job on H100s. Call it only in a function that a `CardProcess` runs."""

import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # noqa: F401  This lets collectives take fake tensors.
import transformers
from torch.testing._internal.distributed.fake_pg import FakeStore

from baton_trainer.backend import loading
from tests.support.fake_cuda import delta_rule, driver, inductor
from tests.support.fake_cuda.card import Card


def fake_rank(ranks):
    """Returns the card. The other ranks do not exist: a collective returns at once."""
    transformers.logging.set_verbosity_error()
    # For a fake tensor, transformers would skip the checks that make the host wait.
    transformers.utils.import_utils.is_fake_tensor = lambda tensor: False
    loading.require_same_as_stored = lambda *arguments: None  # A fake tensor has no values to compare.
    card = Card()
    driver.install(card)
    inductor.install(card)
    delta_rule.install(card)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    dist.ProcessGroup.set_timeout = lambda group, timeout: None  # The fake backend has none.
    card.__enter__()
    return card


def skip_weight_files():
    """Lets a rank start from a folder that has a config and no weights."""

    class NoWeights:
        def __init__(self, *args, **kwargs): ...
        def read_into(self, tensors): ...

    loading._SavedWeights = NoWeights
