"""Sizes the teams of `team.cl`: the items that share one reduction."""

from __future__ import annotations

from typing import NamedTuple

from acl_jax.backends.gpu.launch import Launch
from acl_jax.backends.gpu.target import Target
from acl_jax.backends.gpu.walk import choice, enough_items

_SIZES = (32, 256)  # few, so that a model needs few programs
_GROUP = 128  # items, unless one team is larger
_FEWEST_TERMS = 8  # in a reduction that is worth sharing
_TERMS_EACH = 16  # beyond which a larger team pays even on a full device


class Teams(NamedTuple):
    size: int

    @classmethod
    def for_reductions(cls, target: Target, count: int, terms: int, name: str = "team") -> Teams:
        """For `count` reductions of so many adjacent `terms`."""
        small, large = _SIZES
        allowed = [n for n in _SIZES if max(n, _GROUP) <= target.largest_group]
        if target.is_cpu or terms < _FEWEST_TERMS or not allowed:
            return cls(1)
        is_idle = count * small < enough_items(target) and terms >= large // 2
        wanted = allowed[-1] if is_idle or terms > _TERMS_EACH * small else small
        return cls(choice(target, name, wanted, (1, *allowed)))

    @property
    def macros(self) -> dict[str, int]:
        return {"TEAM": self.size, "GROUP": max(self.size, _GROUP)}

    def spread(self, launch: Launch) -> Launch:
        """The launch, with a team in place of each of its items."""
        group = self.macros["GROUP"] if self.size > 1 else None
        return launch.replace(items=launch.items * self.size, group=group)
