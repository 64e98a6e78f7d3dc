"""The intermediate representations: regions, tile programs, loops, and the plan."""
