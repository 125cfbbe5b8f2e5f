"""The operators. A family's module holds its functions, shape rules, definitions, derivatives."""
