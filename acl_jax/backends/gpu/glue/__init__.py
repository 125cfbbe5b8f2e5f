"""Runs a region's glue, the steps that are not our operators, as kernels made from `glue.cl`."""
