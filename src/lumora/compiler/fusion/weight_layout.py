"""Gives weights the layouts that the policy chose. `ir/packing.py` moves their values to match."""

from lumora.compiler.fusion.dataflow import Dataflow
from lumora.compiler.fusion.regions import Layouts, build_group


def lay_out_weights(dataflow: Dataflow, layouts: Layouts) -> Dataflow:
    """Rebuilds each kernel that reads one of these weights, so that it indexes the new layout."""
    groups = dict(dataflow.groups)
    for root, group in groups.items():
        if not layouts.keys().isdisjoint(group.operands):
            groups[root] = build_group(root, set(group.nodes), layouts, group.siblings)
    return dataflow._replace(groups=groups)
