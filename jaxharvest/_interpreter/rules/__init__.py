"""How the interpreter runs each higher-order primitive, for every handler."""
