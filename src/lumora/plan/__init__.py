"""From a graph to an ordered list of kernel runs over one arena."""
