"""The engine for CUDA GPUs. vLLM reads its settings as it is imported, so they are made here, ahead of any import."""

import os

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    # Its ranks are all on this machine, and must open no port to any other.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the engine has a process of its own already
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
