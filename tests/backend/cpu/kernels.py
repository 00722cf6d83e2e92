"""Small kernels that keep their tiles, run natively."""

import teenyc
from teenyc.driver import Job
from teenyc.ir.options import Options
from teenyc.ir.processors import PROCESSORS
from teenyc.passes.shared.facts import judge_by_launch
from tests.passes.harness import OWN_TILES, function_of, leaves_for, source


def native(parameters, body, **options):
    return teenyc.loads(source(parameters, body), cpu="native", **{"disable": OWN_TILES} | options).k


def compiled_for(name, parameters, body, grid=(4,), **scalars):
    """Its one step's binary, and the text of each phase."""
    function = function_of(source(parameters, body))
    job = Job(function, Options(disabled=OWN_TILES), traced=True, processor=PROCESSORS[name])
    compiled = job.compile(judge_by_launch(leaves_for(function, grid, **scalars)))
    return compiled.variant.binaries[0], {each.phase: each.text for each in compiled.trace}
