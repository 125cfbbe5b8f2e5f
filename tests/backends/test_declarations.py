"""Plans are filled by name from the kernels' own declarations, and laid out as a compiler would."""

import struct
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

from acl_jax.backends.abi.declarations import Declarations, PlanError

SOURCE = """
typedef long long Index;
typedef unsigned char Byte;
#define AXES 2
constexpr int kMost = 2, kTwice = kMost * 2;
enum Mode : Index { kEdge, kHardSwish = kTwice + 1, kWrap };
enum { SUMS, FIXED_POINT };
typedef struct {
  long length;  // a comment; with { punctuation }
  float share;
} Axis;
struct Plan {
  Index count, stage;

  Index twice(Index a, Index b) const {
    if (a) { return b; }
    return 2 * count;
  }
  float low;
  double scale;
  Mode mode;
  Byte fill[kMost + 1];
  Axis axes[AXES];
  void declared_only(int, int) const;
};
"""


class Axis(NamedTuple):
    share: float
    length: int


FIELDS = {
    "axes": [Axis(0.5, 7), {"length": np.int32(8), "share": 1}],
    "fill": b"abc",
    "mode": "wrap",
    "scale": 3,
    "low": -1.5,
    "stage": "fixed_point",
    "count": np.True_,
}


def test_fields_take_the_declared_order_and_types():
    want = struct.pack("=qqf4xdq3s5xqf4xqf4x", 1, 1, -1.5, 3.0, 6, b"abc", 7, 0.5, 8, 1.0)
    assert Declarations(SOURCE).encode("Plan", FIELDS).tobytes() == want


def test_a_compiler_reads_what_was_written(tmp_path):
    main = """
        #include <cstdio>
        int main() {
          Plan p;
          std::fread(&p, sizeof p, 1, stdin);
          std::printf("%zu %g %g %d %c %g", sizeof p, p.low, p.scale, p.mode == kWrap, p.fill[2],
                      p.axes[1].share);
        }
    """
    (tmp_path / "main.cc").write_text(SOURCE + main)
    subprocess.run(["c++", "-w", tmp_path / "main.cc", "-o", tmp_path / "main"], check=True)
    plan = Declarations(SOURCE).encode("Plan", FIELDS).tobytes()
    printed = subprocess.check_output(tmp_path / "main", input=plan)
    assert printed.decode() == f"{len(plan)} -1.5 3 1 c 1"


@pytest.mark.parametrize(
    "change, complaint",
    [
        ({"max_rows": 1}, "Plan has no fields max_rows"),
        ({"axes": [Axis(0, 0), {"length": 1}]}, "Plan.axes lacks the fields share"),
        ({"axes": [(1, 2.0), (1, 2.0)]}, "takes the fields of a Axis by name"),
        ({"axes": [Axis(0, 0)]}, "Plan.axes has 2 elements, but got 1"),
        ({"count": 1.0}, "Plan.count is declared Index, but got 1.0"),
        ({"scale": None}, "Plan.scale is declared double"),
        ({"mode": 1}, "Plan.mode takes the name of a Mode"),
        ({"mode": "sums"}, "'sums' is not one of kEdge, kHardSwish, kWrap"),
        ({"fill": b"ab"}, "Plan.fill has 3 elements"),
    ],
)
def test_a_field_that_the_kernel_would_misread_is_refused(change, complaint):
    with pytest.raises(PlanError, match=complaint):
        Declarations(SOURCE).encode("Plan", FIELDS | change)


def test_constants_and_enumerators():
    declared = Declarations(SOURCE)
    assert [declared.constant(name) for name in ("AXES", "kTwice", "kWrap")] == [2, 4, 6]
    assert declared.enumerator("hard_swish", "Mode") == 5
    assert declared.size("Axis") == 16
    with pytest.raises(PlanError, match="no constant kLeast"):
        declared.constant("kLeast")
