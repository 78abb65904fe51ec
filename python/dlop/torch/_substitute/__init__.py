"""Puts ops into the graphs that Dynamo traces. The search is dlop._substitute's."""
