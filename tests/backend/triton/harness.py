"""Compiles small kernels with no GPU, with or without one of the workarounds. They keep their own tiles."""

from unittest import mock

import pytest

from teenyc.backend.triton import workarounds
from teenyc.backend.triton.bindings import VERSION
from teenyc.driver import Job, Options
from teenyc.passes.pipeline import PASSES
from teenyc.passes.shared.facts import judge_by_launch
from tests.passes.harness import OWN_TILES, function_of, leaves_for


def compiled(text, arch=90, warps=None, without=(), options=None, with_sass=False, **scalars):
    function = function_of(text)
    judge = judge_by_launch(leaves_for(function, (1,), **scalars))
    assert set(without) <= {*workarounds.FAULTS, *PASSES}
    options = (options or Options())._replace(disabled=OWN_TILES.union(without).intersection(PASSES))
    with mock.patch.object(workarounds, "DISABLED", set(without)):
        return Job(function, options, arch, warps, traced=True, with_sass=with_sass).compile(judge)


def phases(text, **settings):
    """The text of each phase, of a kernel that must compile in the usual way."""
    result = compiled(text, **settings)
    assert not detours(result)
    return {trace.phase: trace.text for trace in result.trace}


def sass_of(text, **settings):
    return phases(text, with_sass=True, **settings)["sass"]


def detours(result):
    return [each.message for each in (*result.warnings, *result.remarks) if "is compiled" in each.message]


def on_triton(*versions):
    return pytest.mark.skipif(VERSION not in versions, reason=f"Triton 3.{VERSION} does not show the fault")
