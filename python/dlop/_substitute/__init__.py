"""Finds the regions of a graph that compute what an op computes. It knows no framework.

An adapter describes a model as a `graph.Graph`, and serves `adapter.Adapter`. Then:

    search = Search(ops_of(given, "substitute"))   # search.py and ops.py
    for region, call in search.run(graph, adapter):
        ...  # put `call` in the place of `region.place`, and drop the nodes that nothing reads any more
    print(search.report)

`regions` lists the regions, `fitting` the calls whose shapes fit one, and `screening` keeps those that agree
on one input. `verification` then tries each on the inputs of `trials`, `sizes` and `branches`, by the measure
of `comparison`.
"""
