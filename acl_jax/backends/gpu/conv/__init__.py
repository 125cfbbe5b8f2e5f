"""The GPU planners for convolutions and dense layers."""
