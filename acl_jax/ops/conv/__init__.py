"""The operators for convolutions and dense layers."""
