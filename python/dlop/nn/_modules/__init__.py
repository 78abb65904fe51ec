"""The modules. Each says which op it is, and a Sequential groups them into steps."""
