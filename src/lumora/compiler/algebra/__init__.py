"""Equal forms of a region, found by rewrite rules in an e-graph."""
