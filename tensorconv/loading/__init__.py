"""Delivery of batches: from worker processes to the consumer, and from there to a device."""

from tensorconv._backend import set_public_module
from tensorconv.loading._collator import Collator
from tensorconv.loading._prefetch import prefetch

__all__ = ["Collator", "prefetch"]

set_public_module(globals())
