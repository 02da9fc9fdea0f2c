"""Runs torchrun so that it exits with its parent. Left waiting for other machines, it would hold its port."""

from commonweight.runtime.workers import exit_with_parent

if __name__ == "__main__":
    exit_with_parent()
    from torch.distributed.run import main

    main()
