import re

import jax.numpy as jnp

import acl_jax as acl
from tests.support import ROOT


def test_the_operator_pages_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/operators.md").read_text(), re.S)
    names = {"acl": acl, "jnp": jnp}
    for block in blocks:
        exec(block, names)
    assert names["both"][0, 4, 4].tolist() == [36] * 6 + [1] * 4


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
