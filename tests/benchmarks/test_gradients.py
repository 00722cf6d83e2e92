"""Each kind of case in `benchmarks/gradients.py` that needs no reference kernels, at a small size."""

import pytest

torch = pytest.importorskip("torch")

from benchmarks import gradient_cases as cases  # noqa: E402


@pytest.mark.parametrize("build", [cases.softmax, cases.layer_norm, cases.rms_norm, cases.cross_entropy])
def test_the_derived_kernel_and_its_peer_do_the_same_work(build):
    work = build(None, torch.randn, 5, 37)
    cases.run(work.forward, work.derived)
    theirs = work.peer()()
    theirs = theirs if isinstance(theirs, tuple) else [theirs]
    for ours, peers, expected in zip(work.gradients, theirs, work.expected(), strict=True):
        torch.testing.assert_close(ours, expected.float())
        torch.testing.assert_close(peers, expected.float())
