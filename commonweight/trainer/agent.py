"""torchrun, made to end with its parent. Left waiting for other machines, it would keep the meeting's port."""

from commonweight.runtime.workers import exit_with_parent

if __name__ == "__main__":
    exit_with_parent()
    from torch.distributed.run import main

    main()
