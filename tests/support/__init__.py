"""What tests share. The helpers that most of them use can be imported from here."""

from tests.support.arrays import LAYOUTS, layouts, random, row, seeds, to_layout
from tests.support.boxes import greedy_nms, random_rois
from tests.support.comparisons import assert_close, assert_same
from tests.support.executables import compiled, custom_calls, run_on_each
from tests.support.processes import ROOT, check_forking, run_python, run_with_cache

__all__ = [
    "LAYOUTS",
    "ROOT",
    "assert_close",
    "assert_same",
    "check_forking",
    "compiled",
    "custom_calls",
    "greedy_nms",
    "layouts",
    "random",
    "random_rois",
    "row",
    "run_on_each",
    "run_python",
    "run_with_cache",
    "seeds",
    "to_layout",
]
