"""How Python speaks to native code: libraries, plans and the constants held outside a program."""
