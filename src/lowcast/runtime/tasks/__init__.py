"""Independent tasks, which run in this process or on a cluster, and whose results can outlive an interruption.

A task is a pure function of some shared values and one item. Since its result follows from their contents alone, it
does not matter where it runs, how often, or whether an earlier process ran it.
"""

from lowcast.runtime.tasks.executor import LOCAL, Executor, open_executor
from lowcast.runtime.tasks.pack import Lazy

__all__ = ["LOCAL", "Executor", "Lazy", "open_executor"]
