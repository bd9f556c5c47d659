"""Where and how a job executes: ranks, devices, attention kernels and the engine."""
