"""Everything about the machine: threads, devices, hosts and progress."""
