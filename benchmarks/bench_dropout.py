"""examples/dropout beside PyTorch. Both sides allocate their result."""

from functools import partial

import torch
from harness import ROOT, best_times, report

import dlop

lib = dlop.library.compile(ROOT / "examples/dropout")
x = torch.ones(2**24)
assert abs(lib.dropout(x, p=0.3).count_nonzero() / x.numel() - 0.7) < 1e-3

for name, ours, peer, target in [
    ("dropout", partial(lib.dropout, x, p=0.3), partial(torch.nn.functional.dropout, x, 0.3), 0.5),
    ("uniform", partial(lib.uniform, x), partial(torch.rand_like, x), None),
    ("normal", partial(lib.normal, x), partial(torch.randn_like, x), None),
]:
    our_time, peer_time = best_times(ours, peer, rounds=10)
    report(f"{name}, 2^24 f32", our_time, "PyTorch", peer_time, target)
