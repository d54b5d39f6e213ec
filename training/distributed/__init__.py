"""Training on several processes: the launcher's settings, the process group, DDP and FSDP2, and failure detection."""
