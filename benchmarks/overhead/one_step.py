"""The shortest training, for `costs.py start-up`.

Loading and unloading torch take seconds, which vary by more than stepwatch adds. So this prints how long the loading
took, for it to be subtracted, and leaves after the last exit handler, before the unloading.
"""

import atexit
import os
import sys
import time


class Stopwatch:
    """Under `stepwatch run`, the probe is loaded within `import torch`. That part counts."""

    ended = None

    def find_spec(self, name, *_):
        if name == "stepwatch":
            self.ended = self.ended or time.perf_counter()


def main():
    atexit.register(os._exit, 0)
    sys.meta_path.insert(0, stopwatch := Stopwatch())
    began = time.perf_counter()
    import torch

    print((stopwatch.ended or time.perf_counter()) - began, flush=True)
    if sys.argv[1:] == ["watch"]:
        import stepwatch

        stepwatch.watch()
    model = torch.nn.Linear(4, 3)
    for x in torch.utils.data.DataLoader(torch.ones(8, 4), 8):
        model(x).sum().backward()


main()
