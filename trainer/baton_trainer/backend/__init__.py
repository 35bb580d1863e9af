"""The models that are trained, on FSDP2 ranks. Start reading at ranks.py, then worker.py."""
