"""Every public call beside its peer or its floor, on inputs that no kernel was tuned on."""
