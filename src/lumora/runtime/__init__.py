"""From a call to a running program: `compile`, its arguments and options, devices and reports."""
