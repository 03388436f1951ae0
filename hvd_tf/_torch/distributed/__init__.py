"""The ``torch.distributed`` back end, and hooks for DistributedDataParallel."""
