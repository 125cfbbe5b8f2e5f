"""The CPU planners for convolutions and dense layers."""
