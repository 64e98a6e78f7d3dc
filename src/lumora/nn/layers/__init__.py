"""The layers, one family to a file. `lumora.nn` has their public names."""
